"""Calls a reward with the arguments that its own framework would pass: verl, slime, ms-swift, TRL or EasyR1."""

import copy
import inspect
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

from workers.reward.compat import MessageText, Sample
from workers.reward.messages import RewardRequest, RowContext, RunSettings
from workers.reward.server_reward import ServerReward

_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL_KEYWORDS = ("prompts", "completion_ids")
_SERVED_MODEL_KEYWORDS = ("reward_router_address", "reward_model_tokenizer")
# A function gets these only if it names them, since `**kwargs` may be passed on to code that would reject them.
_OPTIONAL_KEYWORDS = ("messages", "images", "prefill")


class Parameters:
    """The parameters of a function, by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)]
        self.names = [item.name for item in named]
        self.required = [item.name for item in named if item.default is item.empty]
        self.keyword_only = [item.name for item in named if item.kind is item.KEYWORD_ONLY]
        self.takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters)

    def accepted(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Returns those of the keywords that the function takes."""
        return {name: value for name, value in keywords.items() if self.takes_any or name in self.names}


@dataclass
class Convention:
    """A way to call reward functions. Each call gets copies, so that a function's changes reach no other call."""

    # What one call scores: a response, a group that is never split, or a batch of whole groups.
    unit: ClassVar[Literal["response", "group", "batch"]] = "response"
    score_keys: ClassVar[tuple[str, ...]] = ("score",)  # Where a dict result has the score.
    reads_special_tokens: ClassVar[bool] = False
    positional: ClassVar[int] = 0  # How many arguments a call passes by position.
    keywords: ClassVar[tuple[str, ...]] = ()  # The arguments that a call passes by name.

    function: Callable[..., Any]
    kwargs: dict[str, Any]  # The user's keywords, unless they went to a constructor.
    args: SimpleNamespace  # The settings that slime and ms-swift pass as `args`.
    run: RunSettings
    is_built_in: bool

    def __post_init__(self) -> None:
        self.parameters = Parameters(self.function)

    def call(self, requests: list[RewardRequest], metrics: dict[str, Any]) -> Any:
        """Calls the function on one unit, and returns its result. The function may log numbers into `metrics`."""
        raise NotImplementedError

    @classmethod
    def check_signature(cls, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        """Raises TypeError if the function could not be called."""
        named = Parameters(function).names[cls.positional :]
        by_name = {name: None for name in (*cls.keywords, *_OPTIONAL_KEYWORDS) if name in named}
        inspect.signature(function).bind(*[None] * cls.positional, **{**by_name, **kwargs})

    def _optional_keywords(self, requests: list[RewardRequest]) -> dict[str, Any]:
        """Returns the row's chat, pictures and prefill, for a function that names them. A batch gets lists."""
        readers: dict[str, Callable[[RowContext], Any]] = {
            "messages": _chat,
            "images": lambda problem: list(map(self.run.decode_image, problem.images)),
            "prefill": lambda problem: problem.prefill,
        }
        named = {
            name: [read(request.problem) for request in requests]
            for name, read in readers.items()
            if name in self.parameters.names[self.positional :]
        }
        return {name: values[0] for name, values in named.items()} if self.unit == "response" else named


class Verl(Convention):
    """`f(data_source, solution_str, ground_truth, extra_info)`, which the built-in functions follow too."""

    keywords: ClassVar[tuple[str, ...]] = (*_VERL_KEYWORDS, *_SERVED_MODEL_KEYWORDS)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._served_model = self._load_served_model()

    def call(self, requests: list[RewardRequest], metrics: dict[str, Any]) -> Any:
        offered = self._values(requests) | self._served_model
        return self.function(**self.parameters.accepted(offered) | self._optional_keywords(requests) | self.kwargs)

    def _values(self, requests: list[RewardRequest]) -> dict[str, Any]:
        (request,) = requests
        problem = request.problem
        text = problem.prefill + request.response if self.is_built_in else request.response
        values = problem.data_source, text, copy.deepcopy(problem.answer), copy.deepcopy(problem.extra_info)
        return dict(zip(_VERL_KEYWORDS, values, strict=True))

    def _load_served_model(self) -> dict[str, Any]:
        """Returns the address and the tokenizer of the chat model that the job serves, as keywords."""
        served = self.run.served_model
        if not served or self.is_built_in:
            return {name: None for name in _SERVED_MODEL_KEYWORDS if name in self.parameters.required}
        tokenizer = None
        if self.parameters.takes_any or "reward_model_tokenizer" in self.parameters.names:
            # The import takes seconds, which other rewards need not wait.
            from workers.models.families.any_model import load_tokenizer

            tokenizer = load_tokenizer(served.path)
        return {"reward_router_address": served.address, "reward_model_tokenizer": tokenizer}


class VerlBatch(Verl):
    """`f(data_sources, solution_strs, ground_truths, extra_infos)`."""

    unit = "batch"
    keywords = (*(f"{name}s" for name in _VERL_KEYWORDS), *_SERVED_MODEL_KEYWORDS)

    def _values(self, requests: list[RewardRequest]) -> dict[str, Any]:
        rows = [Verl._values(self, [request]) for request in requests]
        return {f"{name}s": [row[name] for row in rows] for name in _VERL_KEYWORDS}


class Slime(Convention):
    """`f(args, sample)`."""

    reads_special_tokens = True
    positional = 2

    def call(self, requests: list[RewardRequest], metrics: dict[str, Any]) -> Any:
        samples = list(map(_slime_sample, requests))
        argument = samples[0] if self.unit == "response" else samples
        return self.function(self.args, argument, **self._optional_keywords(requests))

    @classmethod
    def check_signature(cls, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        super().check_signature(function, {})  # The user's keywords are on `args`.


class SlimeGroup(Slime):
    """`f(args, samples)`."""

    unit = "group"


class EasyR1(Convention):
    """`f(reward_input)`, with a dict of `response`, `response_length` and `ground_truth`."""

    score_keys = ("overall", "score")
    positional = 1

    def call(self, requests: list[RewardRequest], metrics: dict[str, Any]) -> Any:
        rows = list(map(self._arguments, requests))
        arguments = rows[0] if self.unit == "response" else map(list, zip(*rows, strict=True))
        return self.function(*arguments, **self._optional_keywords(requests) | self.kwargs)

    def _arguments(self, request: RewardRequest) -> tuple[Any, ...]:
        answer = copy.deepcopy(request.problem.answer)
        if self.positional == 2:
            return request.response, answer
        return ({"response": request.response, "response_length": len(request.response_ids), "ground_truth": answer},)


class EasyR1Batch(EasyR1):
    """`f(reward_inputs)`."""

    unit = "batch"


class EasyR1Pair(EasyR1):
    """`f(predict_str, ground_truth)`."""

    positional = 2


class EasyR1PairBatch(EasyR1Pair):
    """`f(predicts, ground_truths)`."""

    unit = "batch"


class Completions(Convention):
    """`f(completions, **columns)`, which ms-swift and TRL share. It passes what either of them would."""

    unit = "batch"
    reads_special_tokens = True

    def call(self, requests: list[RewardRequest], metrics: dict[str, Any]) -> Any:
        parameters, rows = self.parameters, list(map(self._row, requests))
        # A column that only another file has is still a column.
        names = self.run.columns.union(parameters.required, *rows)
        keywords: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
        keywords |= {
            "trainer_state": SimpleNamespace(global_step=requests[0].problem.step, max_steps=self.run.total_steps),
            "log_metric": metrics.__setitem__,
            "log_extra": lambda *_, **__: None,
            **self.kwargs,
        }
        first = parameters.names[0] if parameters.names else None
        if first in parameters.keyword_only or first in _TRL_KEYWORDS or "completions" in parameters.names[1:]:
            return self.function(**parameters.accepted(keywords))
        # ms-swift passes the completions by position, so the first parameter may have any name.
        completions = keywords.pop("completions")
        keywords.pop(first or "", None)
        return self.function(completions, **parameters.accepted(keywords))

    @classmethod
    def check_signature(cls, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        """Accepts any signature, since any parameter may be a column."""

    def _row(self, request: RewardRequest) -> dict[str, Any]:
        problem, token_ids = request.problem, request.response_ids.tolist()
        text = problem.prefill + (request.response if self.is_built_in else request.marked_response)
        prompt = problem.columns.get("prompt")
        row = {
            "prompts": MessageText.of("user", prompt) if isinstance(prompt, str) else _chat(problem),
            "completion_ids": token_ids,
            "prompt_id": f"prompt_{problem.row}",
            "request_id": uuid.uuid4().hex,
            "finish_reason": "length" if request.truncated else "stop",
            "rollout_infos": {},
            **problem.media,
            **copy.deepcopy({**problem.extra_info, **problem.columns, "ground_truth": problem.answer}),
            "completions": MessageText.of("assistant", text),
            "messages": [*_chat(problem), {"role": "assistant", "content": text}],
            "response_token_ids": token_ids,
            "is_truncated": request.truncated,
        }
        if problem.columns.get("solution") is None:
            row["solution"] = copy.deepcopy(problem.answer)
        if problem.images:
            row["images"] = [
                {"bytes": image, "path": None} if isinstance(image, bytes) else {"bytes": None, "path": image}
                for image in problem.images
            ]
        if problem.videos:
            row["videos"] = copy.copy(problem.videos)
        return row | self._as_trl_passes(request) if self.run.trl_inputs and not self.is_built_in else row

    def _as_trl_passes(self, request: RewardRequest) -> dict[str, Any]:
        problem = request.problem
        images = list(map(self.run.decode_image, problem.images))
        return {
            "prompts": _chat(problem),
            "completions": [{"role": "assistant", "content": request.response}],
            "images": images,
            "image": images[0] if images else None,
        }


class Request(Convention):
    """`f(request)`, for the built-in rewards that ask a server and need all of a request."""

    reads_special_tokens = True

    def call(self, requests: list[RewardRequest], metrics: dict[str, Any]) -> Any:
        return self.function(*requests)


def find_convention(code: Callable[..., Any], kwargs: dict[str, Any]) -> type[Convention]:
    """Returns the convention that a reward's signature implies. A signature that fits none is taken for verl's."""
    if inspect.isclass(code):
        return Request if issubclass(code, ServerReward) else Completions
    parameters = Parameters(code)
    names = parameters.names
    first, second, *_ = [*names, "", ""]
    if first == "args" and second.startswith("sample"):
        return SlimeGroup if second == "samples" else Slime
    if "completions" in names or first in _TRL_KEYWORDS:
        return Completions
    if "solution_strs" in names:
        return VerlBatch
    if "solution_str" in names or first in _VERL_KEYWORDS or first in kwargs or first not in parameters.required:
        return Verl
    if second in ("ground_truth", "ground_truths"):
        return EasyR1PairBatch if second == "ground_truths" else EasyR1Pair
    declared = getattr(inspect.getmodule(code), "REWARD_TYPE", None)
    by_name = {"reward_inputs": "batch", "reward_input": "sequential"}.get(first)
    return {"batch": EasyR1Batch, "sequential": EasyR1}.get(declared or by_name or "", Verl)


def _chat(problem: RowContext) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in problem.messages]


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
