"""The messages between the driver, the reward workers and the reward functions' processes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

FAILURE_KINDS = ("timeout", "crash", "exception", "invalid")


@dataclass(frozen=True)
class RowContext:
    """What reward functions may read about a dataset row. All requests of a group refer to the same one."""

    where: str  # The file and the row number, for error messages.
    data_source: str
    answer: Any
    extra_info: dict[str, Any]
    columns: dict[str, Any]
    media: dict[str, Any]  # The image and video columns.
    messages: list[tuple[str, str]]
    prompt: str
    prompt_ids: list[int]
    step: int
    prefill: str = ""  # The start of the reply that the prompt already holds, such as a Thinking model's `<think>\n`.
    row: int = 0  # The row's index among all loaded files.
    images: list[bytes | str] = field(default_factory=list)  # Each image's bytes, or its absolute path.
    videos: list[Any] = field(default_factory=list)  # The same for each video, or a list of that for its frames.

    @property
    def all_columns(self) -> dict[str, Any]:
        """The row's values by name, with the entries of `extra_info` among them."""
        return {**self.extra_info, **self.columns, "data_source": self.data_source}


class EpisodeSummary(NamedTuple):
    """What the rewards get of an episode, besides its tokens."""

    response_mask: np.ndarray  # bool [tokens]: True where the model sampled a token
    extra_info: dict[str, Any]  # It is added to the row's.


@dataclass(frozen=True)
class TokenizedGroup:
    """A group as the driver sends it to a reward worker, which decodes the responses."""

    problem: RowContext
    response_ids: list[np.ndarray]  # int32 [tokens] for each response
    truncated: list[bool]
    episodes: list[EpisodeSummary] = field(default_factory=list)  # One for each response, or none for single replies.


@dataclass(frozen=True)
class RewardRequest:
    """One decoded response, to be scored by a reward function."""

    problem: RowContext
    response: str  # The text without special tokens.
    # The next two are decoded only if some reward reads them.
    marked_response: str  # The text with special tokens such as grounding markers, but without chat-control tokens.
    raw_response: str  # The text with all its special tokens.
    response_ids: np.ndarray  # int32 [tokens]: the sampled ones only, so that an observation adds no length
    truncated: bool


@dataclass(frozen=True)
class RewardResult:
    """What one reward function gave for one response. With neither value nor failure, the reward does not apply."""

    value: float | None = None
    details: dict[str, float] = field(default_factory=dict)
    is_plain_number: bool = False
    failure: str | None = None  # One of FAILURE_KINDS.
    message: str = ""  # Why it failed. The last line says so by itself.
    has_fallback: bool = True  # False if a failure must leave the response out, whatever `reward.fallback_score` is.
    reasoning: str = ""  # What a judge wrote.
    events: dict[str, bool] = field(default_factory=dict)  # Such as `cached`. The share of each is a metric.
    was_called_again: bool = field(default=False, compare=False)  # An earlier call that held this response failed.
    blocked_s: float = field(default=0.0, compare=False)  # How long a call ran alone, if it mostly sat waiting.


@dataclass(frozen=True)
class CallLimits:
    """How a loaded reward is to be called."""

    unit: str  # What one call scores: a "response", a "group" or a "batch".
    max_concurrent: int  # Calls at once.
    reads_special_tokens: bool
    asks_server: bool  # It limits the time of its own requests, and its failures say nothing about the response.


# The calls to make, by number, and a function that is given each call's number and results as it ends.
Calls = dict[int, list[RewardRequest]]
Deliver = Callable[[int, list[RewardResult]], None]


class ScoredGroup(NamedTuple):
    """A reward worker's answer to a `TokenizedGroup`."""

    texts: list[str]  # The decoded responses, without special tokens.
    results: list[list[RewardResult]]  # Indexed by response, then by reward function.


@dataclass(frozen=True)
class ServedModel:
    """A chat model that the job serves for its rewards, behind an OpenAI-compatible API."""

    address: str  # `host:port`
    path: str  # The model's folder or hub id, from which its tokenizer loads.


@dataclass(frozen=True)
class RunSettings:
    """The few settings that rewards read from their trainer."""

    max_response_length: int
    group_size: int
    total_steps: int
    columns: frozenset[str]  # The names of all columns that any row has.
    decode_image: Callable[[bytes | str], "Image"]  # It gives rewards the pictures that the model saw.
    trl_inputs: bool = False
    control_token_ids: frozenset[int] = frozenset()  # The chat-control, end, padding and media tokens.
    served_model: ServedModel | None = None
