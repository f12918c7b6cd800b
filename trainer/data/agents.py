"""Decides for each row whether its responses are episodes, and which tools its prompt offers."""

from dataclasses import dataclass
from typing import Any

from conf.episode_schema import SINGLE_TURN_AGENT, TOOL_AGENT
from trainer.data.cells import is_blank, parse_nested
from trainer.data.errors import BadRow
from trainer.data.rows import Row

AGENT_COLUMNS = ("agent_name", "tool_selection")  # The entries of a row's `extra_info` that decide this.


@dataclass(frozen=True)
class Agents:
    """A job's choice between one reply and an episode, with the schemas of its tools."""

    default: str = TOOL_AGENT
    schemas: tuple[dict[str, Any], ...] = ()

    def is_episode(self, row: Row) -> bool:
        name = row.extra_info.get("agent_name")
        name = self.default if is_blank(name) else str(name).strip()
        if name not in (SINGLE_TURN_AGENT, TOOL_AGENT):
            raise BadRow(f"its agent_name is {name!r:.50}; make it {TOOL_AGENT} or {SINGLE_TURN_AGENT}")
        return name == TOOL_AGENT

    def tool_names(self, row: Row) -> tuple[str, ...]:
        """Returns the job's tools, or those of them that the row's `tool_selection` names."""
        names = tuple(schema["function"]["name"] for schema in self.schemas) if self.is_episode(row) else ()
        selection = parse_nested(row.extra_info.get("tool_selection"))
        if not names or is_blank(selection) or selection == []:
            return names
        selected = selection if isinstance(selection, list) else [selection]
        if unknown := [name for name in selected if name not in names]:
            raise BadRow(f"its tool_selection has {unknown[0]!r:.50}, and the tools are {', '.join(names)}")
        return tuple(name for name in names if name in selected)
