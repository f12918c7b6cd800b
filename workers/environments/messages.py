"""What an episode's environment is given, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image

from workers.reward.messages import RowContext
from workers.turn import ToolCall

Schema = dict[str, Any]  # A tool in OpenAI's form: {"type": "function", "function": {"name": ..., ...}}.


@dataclass(frozen=True)
class EnvironmentInfo:
    """What the job must know about its environment before any episode."""

    tool_schemas: tuple[Schema, ...] = ()  # The prompt shows these.
    has_reset: bool = False  # Whether an episode starts with a reset, which may change its prompt.
    adds_to_score: bool = False  # Whether the framework that it was written for adds its rewards to the score.
    # Whether its one reward comes with `done`. If an episode must end after another answer, because the observation
    # does not fit, giving it the same turn again with `is_last` gets that reward, and runs no tool.
    scores_at_end: bool = False


@dataclass(frozen=True)
class EpisodeRow:
    """What an environment may read about an episode's row."""

    context: RowContext
    decode_image: Callable[[bytes | str], Image]  # It gives the picture that the model saw, at its original size.
    # For each of the row's images: the coordinates that the model's boxes give to its bottom and right edges.
    box_extents: tuple[tuple[int, int], ...]
    tool_names: tuple[str, ...]  # The tools that this row's prompt offers.


@dataclass(frozen=True)
class ModelTurn:
    """One turn of the model."""

    text: str  # With special tokens such as `<tool_call>`, but without chat-control tokens.
    token_ids: list[int]
    number: int  # From 1.
    was_cut: bool  # A length limit ended it, and not a stop token.
    is_last: bool  # The episode ends here whatever the answer is, so tools are not called.


@dataclass(frozen=True)
class Message:
    """A message of an observation, or of a prompt."""

    role: str  # "user" or "tool"; in a prompt also "system" or "assistant".
    parts: tuple[str | Image, ...]  # The images are RGB.


@dataclass(frozen=True)
class StepResult:
    """An environment's answer to a turn."""

    messages: tuple[Message, ...] = ()  # The observation. There is at least one message, unless `done`.
    reward: float | None = None  # The environment's own, which is not that of a tool call.
    done: bool = True
    calls: tuple[ToolCall, ...] = ()
    info: dict[str, Any] = field(default_factory=dict)  # Further values for the rewards, which JSON can hold.
