"""What a step knows about its responses: first as they were generated, then as tensors to learn from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from trainer.data.rows import Row
from workers.batch import Group
from workers.reward.worker import Reward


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
    mask: Tensor  # bool: the tokens that carry a loss
    rollout_log_probs: Tensor
    old_log_probs: Tensor | None = None
    ref_log_probs: Tensor | None = None
    advantages: Tensor | None = None

    @classmethod
    def of(cls, groups: list[Group]) -> "Experience":
        responses = [response for group in groups for response in group.responses]
        return cls(
            groups=groups,
            mask=_padded(response.loss_mask for response in responses),
            rollout_log_probs=_padded(response.log_probs for response in responses),
        )

    def select(self, groups: Sequence[int]) -> "Experience":
        rows = torch.arange(len(self.mask)).view(len(self.groups), -1)[list(groups)].flatten()
        values = {member.name: getattr(self, member.name) for member in fields(self)}
        tensors = {name: value[rows] for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, groups=[self.groups[index] for index in groups], **tensors)

    def mini_batches(self, prompts: int) -> Iterator["Experience"]:
        for start in range(0, len(self.groups), prompts):
            yield self.select(range(start, min(start + prompts, len(self.groups))))

    def join(self, pieces: Iterable[Tensor]) -> Tensor:
        """Micro-batches' [responses, their longest] -> one tensor as wide as the others here."""
        return torch.cat([pad(piece, (0, self.mask.shape[1] - piece.shape[1])) for piece in pieces])


def _padded(rows: Iterable[Sequence[float]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
