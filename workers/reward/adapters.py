"""Calls a reward the way its own framework would, and reads what it returns."""

import asyncio
import copy
import inspect
import math
import traceback
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from workers.reward.compat import Sample
from workers.reward.messages import RewardRequest, RewardResult, RunSettings
from workers.reward.registry import RewardSpec


class Scorer:
    """Adapts one verl, slime or ms-swift reward to a common call. A reward class is instantiated here, once."""

    def __init__(self, spec: RewardSpec, run: RunSettings, loop: asyncio.AbstractEventLoop) -> None:
        self.spec, self.run, self.loop = spec, run, loop
        self.convention = spec.convention
        settings = {
            **dict.fromkeys(("max_completion_length", "rollout_max_response_len"), run.max_response_length),
            **dict.fromkeys(("num_generations", "n_samples_per_prompt"), run.group_size),
            "reward_key": None,
            **spec.kwargs,
        }
        self.args = SimpleNamespace(**settings)
        self.function: Any = spec.code
        if inspect.isclass(spec.code):
            # ms-swift 3 fills parameters from training arguments of the same name; 4 passes `args`.
            offered, wanted = {**settings, "args": self.args}, inspect.signature(spec.code).parameters
            self.function = spec.code(**{**{name: offered[name] for name in wanted if name in offered}, **spec.kwargs})

    def score(self, requests: list[RewardRequest]) -> list[RewardResult]:
        """Returns one result for each request. If a batched call fails, every request gets that failure."""
        if self.convention in ("verl", "slime"):
            results = self._run_all([lambda request=request: self._call_one(request) for request in requests])  # type: ignore[misc]
        else:
            (batch,) = self._run_all([lambda: self._call_batch(requests)])
            if isinstance(batch, BaseException):
                batch = [batch] * len(requests)
            if not hasattr(batch, "__len__") or len(batch) != len(requests):
                message = f"It returned {batch!r:.200} for {len(requests)} responses. Return a list with one each."
                return [RewardResult(failure="invalid", message=message)] * len(requests)
            results = list(batch)
        return [self._parse_result(result) for result in results]

    def _run_all(self, calls: list[Callable[[], Any]]) -> list[Any]:
        """Returns each call's result or exception. Coroutines run concurrently."""

        async def gather(results: list[Any]) -> list[Any]:
            async def finish(result: Any) -> Any:
                return await result if inspect.isawaitable(result) else result

            return await asyncio.gather(*map(finish, results), return_exceptions=True)

        results: list[Any] = []
        for call in calls:
            try:
                results.append(call())  # Outside the loop: a plain function may start one of its own.
            except Exception as error:
                results.append(error)
        return self.loop.run_until_complete(gather(results)) if any(map(inspect.isawaitable, results)) else results

    def _call_one(self, request: RewardRequest) -> Any:
        if self.convention == "slime":
            return self.function(self.args, _slime_sample(request))
        # Copies: the responses of a group would otherwise see each other's changes.
        return self.function(
            data_source=request.problem.data_source,
            solution_str=request.response,
            ground_truth=copy.deepcopy(request.problem.answer),
            extra_info=copy.deepcopy(request.problem.extra_info),
            **self.spec.kwargs,
        )

    def _call_batch(self, requests: list[RewardRequest]) -> Any:
        if self.convention == "slime_group":
            return self.function(self.args, list(map(_slime_sample, requests)))
        rows = list(map(_swift_row, requests))
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        named = [
            parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ]
        # A column that only another file has is still a column.
        required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        keywords: dict[str, Any] = {
            name: [row.get(name) for row in rows] for name in set(required).union(self.run.columns, *rows)
        }
        keywords["trainer_state"] = SimpleNamespace(
            global_step=requests[0].problem.step, max_steps=self.run.total_steps
        )
        if not inspect.isclass(self.spec.code):
            keywords |= self.spec.kwargs
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            keywords = {parameter.name: keywords[parameter.name] for parameter in named if parameter.name in keywords}
        keywords.pop("completions", None)
        return self.function([request.response for request in requests], **keywords)

    def _parse_result(self, result: Any) -> RewardResult:
        if isinstance(result, BaseException):
            kind = "timeout" if isinstance(result, TimeoutError) else "exception"
            return RewardResult(failure=kind, message="".join(traceback.format_exception(result)))
        key = self.args.reward_key or "score"
        entries = result if isinstance(result, Mapping) else {key: result}
        if key in entries and entries[key] is None:
            return RewardResult()
        numbers = {str(name): number for name, value in entries.items() if (number := _as_number(value)) is not None}
        if key not in numbers:
            message = f"It returned {result!r:.200}. Return a finite number, None, or a dict with one under {key!r}."
            return RewardResult(failure="invalid", message=message)
        return RewardResult(numbers.pop(key), numbers, is_plain_number=not isinstance(result, Mapping))


def _slime_sample(request: RewardRequest) -> Sample:
    problem = request.problem
    metadata = problem.columns.get("metadata")
    return Sample(
        prompt=problem.prompt,
        response=request.raw_response,
        label=copy.deepcopy(problem.answer),
        metadata=copy.deepcopy({**problem.extra_info, **(metadata if isinstance(metadata, dict) else {})}),
        tokens=problem.prompt_ids + request.response_ids.tolist(),
        response_length=len(request.response_ids),
        status=Sample.Status.TRUNCATED if request.truncated else Sample.Status.COMPLETED,
    )


def _swift_row(request: RewardRequest) -> dict[str, Any]:
    problem = request.problem
    turns = [*problem.messages, ("assistant", request.response)]
    return {
        **problem.media,
        **copy.deepcopy({**problem.extra_info, **problem.columns, "ground_truth": problem.answer}),
        "solution": copy.deepcopy(
            problem.answer if problem.columns.get("solution") is None else problem.columns["solution"]
        ),
        "messages": [{"role": role, "content": text} for role, text in turns],
        "response_token_ids": request.response_ids.tolist(),
        "is_truncated": request.truncated,
    }


def _as_number(value: Any) -> float | None:
    """Returns a finite Python, NumPy or torch scalar as a float, and None for anything else, numeric text included."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None
