"""The messages between the driver, the reward workers and the reward functions' processes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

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


@dataclass(frozen=True)
class TokenizedGroup:
    """A group as the driver sends it to a reward worker, which decodes the responses."""

    problem: RowContext
    response_ids: list[np.ndarray]  # int32 [tokens] for each response
    truncated: list[bool]


@dataclass(frozen=True)
class RewardRequest:
    """One decoded response, to be scored by a reward function."""

    problem: RowContext
    response: str
    raw_response: str  # The text with its special tokens. It is decoded only if a slime reward is in use.
    response_ids: np.ndarray  # int32 [tokens]
    truncated: bool


@dataclass(frozen=True)
class RewardResult:
    """What one reward function gave for one response. With neither value nor failure, the reward does not apply."""

    value: float | None = None
    details: dict[str, float] = field(default_factory=dict)
    is_plain_number: bool = False
    failure: str | None = None  # One of FAILURE_KINDS.
    message: str = ""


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
    served_model: ServedModel | None = None
