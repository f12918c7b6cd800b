"""The requests that a rollout engine takes, and the results that it returns."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from workers.batch import Prompt, Response, TailImages


@dataclass(frozen=True)
class Distribution:
    """How logits become the distribution that is sampled. The settings apply in this order."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True, eq=False)
class Request:
    """Asks for one response, or for the rest of one."""

    id: int  # No two unfinished requests of an engine have the same.
    seed: tuple[int, ...]
    max_tokens: int  # The limit on new tokens, at least 1. The tail does not count.
    stop_tokens: tuple[int, ...] | None = None  # None means the engine's own, and its stop strings.
    # int32 [tokens]: tokens that follow the prompt, and that the response continues.
    tail: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    tail_images: TailImages | None = None
    # If set, a later request with the same id and prompt may continue this one. The native engine then keeps its
    # cache, until that request or `Engine.forget`. vLLM and SGLang find it in their prefix caches.
    may_continue: bool = False
    turn_start: int = 0  # Where the present turn begins in the tail. A stop string may begin from there on.


@dataclass(frozen=True)
class GroupRequest:
    """Requests with the same prompt, which the engine computes once."""

    prompt: Prompt
    requests: tuple[Request, ...]
    distribution: Distribution = Distribution()


@dataclass(frozen=True)
class RequestResult:
    """How a request ended."""

    id: int
    # The new tokens only. Its experts are those of every token after the prompt but the last, the tail's included.
    response: Response
    aborted: bool = False  # The response then has what was generated so far, which may be nothing.
    prompt_experts: Tensor | None = None  # uint8 [prompt tokens, layers, experts per token], for routing replay
