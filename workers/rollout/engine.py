"""The interface of a rollout engine, which takes token ids and images, and returns token ids and log-probs."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.batch import GenerationOutput, Prompt
from workers.cluster.worker_process import WorkerProcess
from workers.rank import RankContext
from workers.rollout.requests import Distribution, GroupRequest, Request, RequestResult
from workers.specs.model import ModelSpec

Shapes = dict[str, tuple[int, ...]]

# An `advance` call lasts this many steps, so that the driver has time to queue the next and gets few calls a second.
STEPS_PER_CALL = 4
# While the driver has more groups, a call ends sooner if this fraction of the requests has, so that they are replaced.
REFILL_FRACTION = 0.1


@dataclass(frozen=True)
class SamplingParams:
    """How to sample the responses of one `generate` call."""

    n: int
    max_tokens: int
    seed: int
    step: int
    stream: int = 0  # Distinguishes several generations for the same row within one step.
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = -1
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    max_total: int | None = None  # The limit on the tokens of a prompt and its response together.
    min_p: float = 0.0

    @property
    def is_plain(self) -> bool:
        """Whether only a temperature is applied, so that the engine samples from the trainer's distribution."""
        keeps_all = self.top_k <= 0 and self.top_p == 1 and not self.min_p
        return self.temperature > 0 and keeps_all and self.repetition_penalty == 1

    @property
    def distribution(self) -> Distribution:
        return Distribution(self.repetition_penalty, self.temperature, self.top_k, self.top_p, self.min_p)

    def tokens_after(self, prompt: Prompt) -> int:
        """Returns the most tokens that a response to this prompt may have."""
        return min(self.max_tokens, self.max_total - len(prompt)) if self.max_total else self.max_tokens

    def seed_for(self, prompt: Prompt, sample: int) -> tuple[int, ...]:
        """Returns the numbers that seed one response's random generator."""
        return self.seed, self.step, self.stream, prompt.row, sample, prompt.repeat

    def group_request(self, prompt: Prompt, first_id: int) -> GroupRequest:
        """Returns the `n` requests for a prompt, with consecutive ids."""
        limit, stops = self.tokens_after(prompt), () if self.ignore_eos else None
        requests = (Request(first_id + sample, self.seed_for(prompt, sample), limit, stops) for sample in range(self.n))
        return GroupRequest(prompt, tuple(requests), self.distribution)


class Engine(ABC):
    """The base class of rollout engines.

    All ranks of a pool make the calls for weights together, and all ranks of a replica those for requests.
    An engine reads no weight files: all its weights come from the actor, or from a `WeightSource` in its place.
    """

    def __init__(self, worker_process: WorkerProcess, spec: ModelSpec, shapes: Shapes) -> None:
        """Starts without weights. `shapes` has the tensors that the engine takes, by their Transformers names."""
        self.worker_process, self.rank = worker_process, RankContext.of(worker_process)
        self.device = spec.device
        self.shapes = shapes
        self._missing = set(shapes)
        self._group_of: dict[int, set[int]] = {}  # For each unfinished request of `advance`, those of its group.
        self._is_advancing = False

    def missing_weights(self) -> set[str]:
        """Returns the names of the tensors that the engine was never sent, or has dropped since."""
        return set(self._missing)

    def pull_weights(self, names: list[str]) -> None:
        """Loads these tensors from the actor in the same process."""
        self.rank.acquire_device(self)  # This comes first, so that the actor offloads before it gathers weights.
        self.load_weights(self.worker_process.workers["actor"].weights_for_engine(names))

    def receive_weights(self, names: list[str]) -> None:
        """Receives and loads these tensors, which the actor in another pool broadcasts at the same time."""
        device, dtype = self.device.kind, self.device.compute_dtype
        bucket = {name: torch.empty(self.shapes[name], dtype=dtype, device=device) for name in names}
        self.rank.weight_update_group.receive(bucket.values())
        self.load_weights(bucket)

    def load_weights(self, bucket: dict[str, Tensor]) -> None:
        """Loads a bucket of unsharded tensors. An unknown name or a wrong shape is an error."""
        self.rank.acquire_device(self)
        for name, tensor in bucket.items():
            if self.shapes.get(name) != tensor.shape:
                raise ValueError(f"The engine has no place for {name} of shape {list(tensor.shape)}.")
        self._load(bucket)
        self._missing -= bucket.keys()

    def wake_up(self) -> None:
        """Makes the engine ready to generate. It is called after the last bucket of weights."""
        if self._missing:
            count, example = len(self._missing), min(self._missing)
            raise RuntimeError(f"The engine was not sent {count} of its tensors, such as {example}.")
        self.rank.acquire_device(self)

    def close(self) -> None:
        """Shuts the engine down. It may be called twice."""
        self._missing = set(self.shapes)

    def generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[GenerationOutput]:
        """Generates `sampling.n` responses to each prompt, on an engine that has no other requests."""
        groups = [sampling.group_request(prompt, index * sampling.n) for index, prompt in enumerate(prompts)]
        self.submit(groups)
        results: dict[int, RequestResult] = {}
        while len(results) < len(groups) * sampling.n:
            results |= {result.id: result for result in self.step()}
        by_group = ([results[request.id] for request in group.requests] for group in groups)
        return [GenerationOutput(tuple(own.response for own in group), group[0].prompt_experts) for group in by_group]

    def advance(self, groups: list[GroupRequest], more_to_come: bool) -> list[RequestResult]:
        """Submits groups, generates for a while, and returns the requests that have ended. The driver calls this.

        The call lasts `STEPS_PER_CALL` steps. Unless the driver has `more_to_come`, it then goes on until a group is
        complete. It counts steps and not seconds, so that all ranks of a replica return together.
        """
        if self._is_advancing:  # The driver queues a call ahead, and the other ranks are still in the failed one.
            raise RuntimeError("The engine's previous call failed.")
        self._is_advancing = True
        for group in groups:
            ids = {request.id for request in group.requests}
            self._group_of |= dict.fromkeys(ids, ids)
        if groups:
            self.submit(groups)
        results: list[RequestResult] = []
        steps, has_complete_group, refill_at = 0, False, REFILL_FRACTION * len(self._group_of)
        while self._group_of:
            for result in self.step():
                results.append(result)
                unfinished = self._group_of.pop(result.id)
                unfinished.remove(result.id)
                has_complete_group |= not unfinished
            steps += 1
            if steps >= STEPS_PER_CALL and (more_to_come or has_complete_group):
                break
            if more_to_come and len(results) >= refill_at:
                break
        self._is_advancing = False
        return results

    @abstractmethod
    def submit(self, groups: list[GroupRequest]) -> None:
        """Queues requests. They start as the engine has room, and in this order, except that SGLang's may overtake."""

    @abstractmethod
    def step(self) -> list[RequestResult]:
        """Generates a few tokens, and returns the requests that have ended. An idle engine returns at once."""

    def abort(self, ids: Collection[int]) -> list[RequestResult]:
        """Ends these requests now, and returns their results. An id that has ended already is ignored."""
        results = self._abort(ids)
        for result in results:
            self._group_of.pop(result.id, set()).discard(result.id)
        return results

    def forget(self, ids: Collection[int]) -> None:  # noqa: B027  It is optional.
        """Frees what is kept of these ended requests, which no other will continue."""

    @abstractmethod
    def _abort(self, ids: Collection[int]) -> list[RequestResult]:
        """Does the engine's own part of `abort`."""

    @abstractmethod
    def release_device(self) -> None:
        """Frees the device's memory, as far as the config asks, because another role is about to use the device."""

    @abstractmethod
    def _load(self, bucket: dict[str, Tensor]) -> None:
        """Loads a bucket whose names and shapes have been checked."""
