"""What the driver asks of a generation engine: token ids and images in, token ids and log-probs out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.batch import GenerationOutput, Prompt
from workers.cluster.worker_process import WorkerProcess
from workers.rank import RankContext
from workers.specs.model import ModelSpec

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class SamplingParams:
    n: int
    max_tokens: int
    seed: int
    step: int
    stream: int = 0  # Tells apart the draws that one step makes for the same row.
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = -1
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    max_total: int | None = None  # Of the prompt and the response together.

    @property
    def is_plain(self) -> bool:
        """Only then does the engine sample from the distribution that the trainer computes."""
        return self.temperature > 0 and self.top_k <= 0 and self.top_p == 1 and self.repetition_penalty == 1

    def tokens_after(self, prompt: Prompt) -> int:
        return min(self.max_tokens, self.max_total - len(prompt)) if self.max_total else self.max_tokens

    def seed_for(self, prompt: Prompt, sample: int) -> tuple[int, ...]:
        """What one response's draws derive from."""
        return self.seed, self.step, self.stream, prompt.row, sample, prompt.repeat


class Engine(ABC):
    """It reads no file of weights: all come from the actor. All ranks of a pool make each call together."""

    def __init__(self, worker_process: WorkerProcess, spec: ModelSpec, shapes: Shapes) -> None:
        """`shapes` has the tensors that it takes, under Transformers' names."""
        self.worker_process, self.rank = worker_process, RankContext.of(worker_process)
        self.device = spec.device
        self.shapes = shapes
        self._missing = set(shapes)

    def missing_weights(self) -> set[str]:
        """The tensors that it was never sent, or has dropped since."""
        return set(self._missing)

    def pull_weights(self, names: list[str]) -> None:
        """From the actor in this process."""
        self.rank.acquire_device(self)  # Before the actor gathers, so that it has offloaded what it should.
        self.load_weights(self.worker_process.workers["actor"].weights_for_engine(names))

    def receive_weights(self, names: list[str]) -> None:
        """From the actor in another pool, while that sends them."""
        kind, dtype = self.device.kind, self.device.compute_dtype
        bucket = {name: torch.empty(self.shapes[name], dtype=dtype, device=kind) for name in names}
        self.rank.weight_update_group.receive(bucket.values())
        self.load_weights(bucket)

    def load_weights(self, bucket: dict[str, Tensor]) -> None:
        """Whole tensors. One that it has no place for is an error."""
        self.rank.acquire_device(self)
        for name, tensor in bucket.items():
            if self.shapes.get(name) != tensor.shape:
                raise ValueError(f"The engine has no place for {name} of shape {list(tensor.shape)}.")
        self._load(bucket)
        self._missing -= bucket.keys()

    def wake_up(self) -> None:
        """After the last bucket, and before it generates."""
        if self._missing:
            count, example = len(self._missing), min(self._missing)
            raise RuntimeError(f"The engine was not sent {count} of its tensors, such as {example}.")
        self.rank.acquire_device(self)

    def close(self) -> None:
        """It may be called twice."""
        self._missing = set(self.shapes)

    @abstractmethod
    def generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[GenerationOutput]:
        """`sampling.n` responses to each prompt. The ranks of a replica get the same prompts, and one answers."""

    @abstractmethod
    def release_device(self) -> None:
        """Another role takes the device."""

    @abstractmethod
    def _load(self, bucket: dict[str, Tensor]) -> None: ...
