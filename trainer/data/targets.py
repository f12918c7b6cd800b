"""What a supervised row teaches: the turns that follow its prompt."""

from dataclasses import dataclass
from typing import Any

from trainer.data.media import Media


@dataclass(frozen=True)
class TargetTurn:
    """An assistant's turn, and the messages that answer it."""

    text: str
    calls: tuple[dict[str, Any], ...]  # Each has a `name`, and a dictionary of `arguments`.
    weight: float  # Of each token's loss. With 0, the turn is only context.
    # Each message's role and pieces: text at even indices, and "image" at odd ones. The last turn has none.
    observation: tuple[tuple[str, tuple[str, ...]], ...] = ()


@dataclass(frozen=True)
class Target:
    """The rest of a row's conversation, and what the row itself tells the chat template."""

    turns: tuple[TargetTurn, ...]  # Empty in a validation row that is only there to be answered.
    images: tuple[Media, ...] = ()  # Those of the observations, in order.
    tools: str | None = None  # The row's own tool schemas, as JSON.
    enable_thinking: bool | None = None
