"""What verl's tool classes may read of their episode."""

import functools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image

from workers.environments.messages import EpisodeRow, Message
from workers.environments.rows import dict_cell, row_messages
from workers.turn import ToolCall


@dataclass
class History:
    """What has happened in an episode since its prompt. It travels with each turn, to whichever process is free."""

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    messages: list[Message] = field(default_factory=list)
    tool_rewards: list[float] = field(default_factory=list)
    extra_fields: dict[str, Any] = field(default_factory=dict)


class AgentData:
    """verl's `agent_data`, for one turn. The row's images are decoded only if a tool reads them."""

    video_data = None

    def __init__(self, row: EpisodeRow, history: History) -> None:
        self._row, self._history = row, history
        self.request_id, self.extra_fields = history.request_id, history.extra_fields
        self.tool_rewards = list(history.tool_rewards)
        self.user_turns = sum(message.role == "assistant" for message in history.messages)
        self.assistant_turns = self.user_turns + 1
        self.metrics: dict[str, Any] = {}

    @functools.cached_property
    def tools_kwargs(self) -> dict[str, Any]:
        return dict_cell(self._row.context.extra_info.get("tools_kwargs"), "tools_kwargs")

    @functools.cached_property
    def messages(self) -> list[dict[str, Any]]:
        return [{"role": message.role, "content": _content(message)} for message in self._chat]

    @functools.cached_property
    def image_data(self) -> list[Image] | None:
        return [part for message in self._chat for part in message.parts if not isinstance(part, str)] or None

    def finish_turn(self, observation: Sequence[Message], calls: Sequence[ToolCall]) -> None:
        self._history.messages += observation
        self._history.tool_rewards += [call.reward for call in calls if call.reward is not None]
        self._history.extra_fields = self.extra_fields  # A tool may have replaced the dict.

    @functools.cached_property
    def _chat(self) -> list[Message]:
        return [*row_messages(self._row), *self._history.messages]


def _content(message: Message) -> str | list[dict[str, Any]]:
    if len(message.parts) == 1 and isinstance(message.parts[0], str):
        return message.parts[0]
    kinds = ["text" if isinstance(part, str) else "image" for part in message.parts]
    return [{"type": kind, kind: part} for kind, part in zip(kinds, message.parts, strict=True)]
