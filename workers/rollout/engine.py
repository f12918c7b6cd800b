"""What the driver asks of a generation engine: token ids and images in, token ids and log-probs out."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from workers.batch import Prompt, Response
from workers.cluster.group import Shared


@dataclass(frozen=True)
class Sampling:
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


class Engine(Protocol):
    def missing_weights(self) -> list[str]:
        """The tensors that it was never sent, or has dropped since."""

    def load_weights(self, bucket: Shared[dict[str, Tensor]]) -> None:
        """Whole tensors under Transformers' names. One that it has no place for is an error."""

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[tuple[Response, ...]]:
        """`sampling.n` responses to each prompt."""
