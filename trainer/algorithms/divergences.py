"""Divergences between the student's and the teacher's next-token distributions, for one chunk of tokens."""

import torch
from torch import Tensor

from conf.distillation_schema import DistillationLossConfig


def compare(config: DistillationLossConfig, student: Tensor, teacher: Tensor, ids: Tensor | None) -> list[Tensor]:
    """Returns the divergence, the student's and the teacher's mass on the top k, and the overlap, each [tokens].

    `student` has log-probs of the whole vocabulary. So has `teacher`, unless `ids`, [tokens, k], names its columns.
    """
    if ids is None:
        divergence = jensen_shannon(student, teacher, config.jsd_beta)
        return [divergence, *[torch.ones_like(divergence)] * 3]
    chosen = student.gather(1, ids)
    if config.loss_mode == "jsd_topk":
        divergence = jensen_shannon(chosen.log_softmax(dim=1), teacher.log_softmax(dim=1), config.jsd_beta)
    else:
        divergence = truncated_forward_kl(chosen, teacher, config.log_prob_min_clamp)
    with torch.no_grad():
        overlap = (chosen >= student.topk(ids.shape[1]).values[:, -1:]).float().mean(dim=1)
        return [divergence, chosen.exp().sum(dim=1), teacher.exp().sum(dim=1), overlap]


def truncated_forward_kl(student: Tensor, teacher: Tensor, floor: float | None) -> Tensor:
    """Sums the terms of KL(teacher, student) that are given. Such a part may be negative, and then counts as zero."""
    if floor is not None:
        student, teacher = student.clamp(min=floor), teacher.clamp(min=floor)
    return (teacher.exp() * (teacher - student)).sum(dim=1).relu()


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Computes the generalized JSD of two sets of log-probs. A `beta` of 0 gives the forward KL, and 1 the reverse."""
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    # The sum is at its minimum in the mixture, so no gradient goes through that. Equal log-probs mix to themselves.
    with torch.no_grad():
        mixture = (teacher - student).abs_().neg_().expm1_().mul_(torch.where(teacher > student, 1 - beta, beta))
        mixture.log1p_().add_(torch.maximum(student, teacher))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    """Returns KL(first, second) of log-probs.

    The added terms sum to zero. They make the gradient exactly zero between equal distributions, where AdamW would
    otherwise turn its rounding into steps.
    """
    return (first.exp() * (first - second - 1) + second.exp()).sum(dim=1)
