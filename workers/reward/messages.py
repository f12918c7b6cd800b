"""What travels to and from the reward workers."""

from dataclasses import dataclass, field
from typing import Any

FAILURE_KINDS = ("timeout", "crash", "exception", "invalid")


@dataclass(frozen=True)
class Problem:
    """A row, shared by the requests of its group."""

    where: str
    data_source: str
    answer: Any
    extra_info: dict[str, Any]
    columns: dict[str, Any]
    media: dict[str, Any]  # The image and video columns.
    messages: list[tuple[str, str]]
    prompt: str
    prompt_ids: list[int]
    step: int


@dataclass(frozen=True)
class RewardRequest:
    problem: Problem
    response: str
    raw_response: str  # With its special tokens.
    response_ids: list[int]
    truncated: bool


@dataclass(frozen=True)
class RewardResult:
    """One reward's verdict on one response. With neither value nor failure, the reward does not apply."""

    value: float | None = None
    details: dict[str, float] = field(default_factory=dict)
    is_plain_number: bool = False
    failure: str | None = None  # One of FAILURE_KINDS.
    message: str = ""


@dataclass(frozen=True)
class RunSettings:
    """The few settings that slime's and ms-swift's rewards read from their trainer."""

    max_response_length: int
    group_size: int
    total_steps: int
    columns: frozenset[str]  # That any row has.
