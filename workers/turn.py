"""The record of one turn of an episode, for rewards, metrics and the report. No model reads it."""

from dataclasses import dataclass, field
from typing import Any

# Each message's role, and its texts and JPEG thumbnails.
RecordedMessages = tuple[tuple[str, tuple[str | bytes, ...]], ...]


@dataclass(frozen=True)
class ToolCall:
    """A call that a turn made."""

    name: str
    reward: float | None = None
    error: str = ""  # If the call failed and the model was told so: why.
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    """Why an environment gave no answer. Its episode ends there."""

    kind: str  # One of the rewards' FAILURE_KINDS.
    message: str  # The last line says why by itself.


@dataclass(frozen=True)
class Turn:
    """What the model wrote, and what its environment answered."""

    text: str
    # The observation that follows: each message's role, and its texts and JPEG thumbnails. Empty after the last turn.
    # Where episodes become SFT rows, the pictures are whole PNG files instead.
    observation: RecordedMessages = ()
    reward: float | None = None  # The environment's own, which is not that of a tool call.
    calls: tuple[ToolCall, ...] = ()
    info: dict[str, Any] = field(default_factory=dict)  # Further values for the rewards, which JSON can hold.
    failure: Failure | None = None
    was_cut: bool = False  # A length limit ended it, and not a stop token.
    prompt: RecordedMessages = ()  # In an episode's first turn: the prompt that a reset gave in place of the row's.
    generation_s: float = field(default=0.0, compare=False)
    environment_s: float = field(default=0.0, compare=False)
