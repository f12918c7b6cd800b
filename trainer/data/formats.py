"""Recognises the row formats of verl, EasyR1, slime, ms-swift, LLaVA and Alpaca by their columns."""

import functools
from typing import Any, NamedTuple

from trainer.data.cells import is_blank, parse_nested

CHAT_COLUMNS = ("messages", "conversations", "conversation")
SWIFT_COLUMNS = (*CHAT_COLUMNS, "query", "instruction")
# Each of these three starts with the default of its config key, such as `data.prompt_key`.
PROMPT_COLUMNS = ("prompt", *CHAT_COLUMNS, "problem", "question", "query", "instruction", "input")
IMAGE_COLUMNS = ("images", "image")
VIDEO_COLUMNS = ("videos", "video")
SYSTEM_COLUMNS = ("system", "system_prompt")
FINAL_COLUMN = "prompt_is_final"  # Where it is true, no system prompt and no template is added.
_OTHER_ANSWER_COLUMNS = ("label", "ground_truth", "answers", "answer_key", "target", "targets", "response", "output")
ANSWER_COLUMNS = ("answer", "solution", "reward_model", *_OTHER_ANSWER_COLUMNS)


@functools.lru_cache(4096)
def _spellings(columns: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the columns that have one of the names: exact matches, then those that differ in case or spaces."""
    exact = [name for name in names if name in columns]
    loose = [column for name in names for column in columns if column.strip().lower() == name.lower()]
    return tuple(dict.fromkeys(exact + loose))


class Columns:
    """Looks up a record's columns by name, ignoring case if there is no exact match."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        self._names = tuple(record)

    def find(self, *names: str) -> str | None:
        """Returns the record's own spelling of the first of these columns that has a value."""
        for name in _spellings(self._names, names):
            if not is_blank(self.record.get(name)):
                return name
        return None

    def value(self, *names: str) -> Any:
        column = self.find(*names)
        return None if column is None else self.record[column]

    def named_by(self, key: str, usual_columns: tuple[str, ...]) -> str | None:
        """Returns the column that a config key names. At the key's default, all of `usual_columns` are tried."""
        return self.find(*usual_columns) if key == usual_columns[0] else self.find(key)


class AnswerCell(NamedTuple):
    """Where a record's answer is."""

    holder: dict[str, Any]  # The record, or the struct in it that has the answer.
    name: str
    path: str  # The dotted name from the record.


def find_answer(record: dict[str, Any], answer_key: str | None) -> AnswerCell | None:
    """Returns the place of the record's answer, which may be blank. A struct on the way is parsed if it is text."""
    for path in _answer_paths(tuple(record), answer_key):
        holder: Any = record
        for parent in path[:-1]:
            if isinstance(holder, dict) and parent in holder:
                holder[parent] = parse_nested(holder[parent])
            holder = holder.get(parent) if isinstance(holder, dict) else None
        if isinstance(holder, dict) and holder.get(path[-1]) is not None:
            return AnswerCell(holder, path[-1], ".".join(path))
    return None


@functools.lru_cache(4096)
def _answer_paths(columns: tuple[str, ...], answer_key: str | None) -> list[tuple[str, ...]]:
    """Returns the places to look for the answer, in order. Each is a column, and then any fields of structs."""
    # Where a row has both, ms-swift's rewards read `solution`; elsewhere that is the working and not the answer.
    plain = ("solution", "answer") if _spellings(columns, CHAT_COLUMNS) else ("answer", "solution")
    paths: list[tuple[str, ...]] = []
    for dotted in [answer_key] if answer_key else ("reward_model.ground_truth", *plain, *_OTHER_ANSWER_COLUMNS):
        first, *fields = [dotted] if _spellings(columns, (dotted,)) else dotted.split(".")
        paths += [(column, *fields) for column in _spellings(columns, (first,))]
    return paths
