"""The reward role: scores decoded responses with the user's function. It imports no model code."""

import asyncio
import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from conf.errors import Refusal
from conf.schema import RewardFunctionConfig
from workers.cluster.host import Host
from workers.user_code import load_function

_KEY = "reward.custom_reward_function"
_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class RewardRequest:
    where: str  # The row's file and number, for errors.
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]


@dataclass(frozen=True)
class Reward:
    score: float
    details: dict[str, float]  # The other numbers that the function returned.


def load_reward_function(config: RewardFunctionConfig) -> Callable[..., Any]:
    if not config.path:
        raise Refusal(f"No reward is set. Set {_KEY}.path to a Python file that defines {config.name}.")
    function = load_function(config.path, config.name, f"{_KEY}.path or .name")
    try:
        inspect.signature(function).bind(**dict.fromkeys(_KEYWORDS), **config.reward_kwargs)
    except TypeError as error:
        raise Refusal(
            f"{config.name} in {config.path} cannot be called as a reward: {error}. "
            f"It must take the keywords {', '.join([*_KEYWORDS, *config.reward_kwargs])}."
        ) from None
    return function


class RewardWorker:
    def __init__(self, host: Host, config: RewardFunctionConfig) -> None:
        self.function = load_reward_function(config)
        self.keywords = config.reward_kwargs
        # One loop for the whole run: an async reward may keep a client that is bound to it.
        self.loop = asyncio.new_event_loop()

    def score(self, requests: list[RewardRequest]) -> list[Reward]:
        async def score_all() -> list[Reward]:
            return await asyncio.gather(*map(self._score_async, requests))

        if inspect.iscoroutinefunction(self.function):
            return self.loop.run_until_complete(score_all())
        return [self._score(request) for request in requests]

    def _score(self, request: RewardRequest) -> Reward:
        with _naming_row(request):
            return _as_reward(self._call(request))

    async def _score_async(self, request: RewardRequest) -> Reward:
        with _naming_row(request):
            return _as_reward(await self._call(request))

    def _call(self, request: RewardRequest) -> Any:
        # A copy each: the responses of a group would otherwise see each other's changes to `extra_info`.
        return self.function(**{name: copy.deepcopy(getattr(request, name)) for name in _KEYWORDS}, **self.keywords)


@contextlib.contextmanager
def _naming_row(request: RewardRequest) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"while scoring a response to {request.where}")
        raise


def _as_reward(returned: Any) -> Reward:
    entries = returned if isinstance(returned, Mapping) else {"score": returned, "acc": returned}
    numbers = {str(name): number for name, value in entries.items() if (number := _as_number(value)) is not None}
    if "score" not in numbers:
        raise ValueError(f"The reward returned {returned!r}. Return a finite number, or a dict with one under 'score'.")
    return Reward(numbers.pop("score"), numbers)


def _as_number(value: Any) -> float | None:
    """Python, NumPy and torch scalars count; text such as a predicted answer does not."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None
