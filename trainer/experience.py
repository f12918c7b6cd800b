"""What a step knows about its responses: first as they were generated, then as tensors to learn from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from trainer.data.rows import Row
from workers.batch import Group, TokenLogProbs


@dataclass(frozen=True)
class Reward:
    score: float
    parts: dict[str, float] = field(default_factory=dict)  # Unweighted, of each reward that applied.
    details: dict[str, float] = field(default_factory=dict)  # The other numbers that they returned.
    failed: bool = False


@dataclass(frozen=True)
class Rollout:
    """A group with the row that it came from, and each response's text and reward."""

    row: Row
    group: Group
    texts: list[str]
    rewards: list[Reward]


@dataclass
class Experience:
    """Tensors are [groups x n, longest response], group after group. The step fills them in as it goes."""

    groups: list[Group]
    mask: Tensor  # bool: the tokens that carry a loss, before rejection
    kept: Tensor  # bool: the same, after rejection
    rollout_log_probs: Tensor
    # The trainer's own view of each token, from whichever pass meets it first.
    trainer_log_probs: Tensor
    entropy: Tensor
    advantages: Tensor
    returns: Tensor
    ref_log_probs: Tensor | None = None
    values: Tensor | None = None
    weights: Tensor | None = None  # Rollout correction's.

    @classmethod
    def of(cls, groups: list[Group]) -> "Experience":
        responses = [response for group in groups for response in group.responses]
        mask = _padded(response.loss_mask for response in responses)
        log_probs = _padded(response.log_probs for response in responses)
        return cls(groups, mask, mask, log_probs, *(torch.zeros(mask.shape) for _ in range(4)))

    @property
    def group_size(self) -> int:
        return len(self.groups[0].responses)

    def rows_of(self, groups: Sequence[int]) -> Tensor:
        return torch.arange(len(self.mask)).view(len(self.groups), -1)[list(groups)].flatten()

    def select(self, groups: Sequence[int]) -> "Experience":
        rows = self.rows_of(groups)
        values = {member.name: getattr(self, member.name) for member in fields(self)}
        tensors = {name: value[rows] for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, groups=[self.groups[index] for index in groups], **tensors)

    def mini_batches(self, prompts: int) -> list[range]:
        return [range(len(self.groups))[start : start + prompts] for start in range(0, len(self.groups), prompts)]

    def join(self, pieces: Iterable[Tensor]) -> Tensor:
        """Pieces of [some responses, any width] -> one tensor as wide as the others here."""
        return torch.cat([pad(piece, (0, self.mask.shape[1] - piece.shape[1])) for piece in pieces])

    def observe(self, groups: Sequence[int], outputs: list[TokenLogProbs]) -> None:
        """Keep what a pass of the actor over these groups gave."""
        if groups:
            rows = self.rows_of(groups)
            self.trainer_log_probs[rows] = self.join(output.log_probs for output in outputs)
            self.entropy[rows] = self.join(output.entropy for output in outputs)

    @property
    def gaps(self) -> Tensor:
        """float64: the trainer's log-probs less the engine's."""
        return self.trainer_log_probs.double() - self.rollout_log_probs

    def on_last_tokens(self, scores: Tensor) -> Tensor:
        """[responses] -> token rewards, with each score on its response's last token."""
        last = torch.tensor([len(response) - 1 for group in self.groups for response in group.responses])
        return scores.new_zeros(self.mask.shape).scatter(1, last[:, None], scores[:, None])


def scores_of(rollouts: list[Rollout]) -> Tensor:
    """float64 [responses]."""
    return torch.tensor([reward.score for rollout in rollouts for reward in rollout.rewards], dtype=torch.float64)


def _padded(rows: Iterable[Sequence[float]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
