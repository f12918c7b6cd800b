"""Computes log-probs and entropy from hidden states, with the logits of only one chunk of tokens at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workers.device import has_fp32_matmul_output
from workers.models.compiled import Compiled


@dataclass(frozen=True)
class LogProbSettings:
    temperature: float
    chunk_size: int
    compiles: bool = False
    # If set, these ranks each have an equal share of the vocabulary, and none ever has all logits of a token.
    ranks: dist.ProcessGroup | None = None


def chunked_log_probs(head: Tensor, hidden: Tensor, labels: Tensor, settings: LogProbSettings) -> tuple[Tensor, Tensor]:
    """Returns the labels' log-probs and the entropy, each fp32 [tokens].

    `head` is [this rank's vocabulary, hidden], `hidden` is [tokens, hidden], and `labels` is [tokens]. Under a sharded
    vocabulary, the gradient of `hidden` is only this rank's part, which the caller sums over the ranks.
    """
    local_labels = labels - settings.ranks.rank() * len(head) if settings.ranks else labels
    return _ChunkedLogProbs.apply(hidden, head, local_labels, settings)


def fp32_logits(head: Tensor, hidden: Tensor) -> Tensor:
    """Returns fp32 [tokens, vocabulary]."""
    if has_fp32_matmul_output(hidden):  # In bf16, a logit of 20 is rounded by up to 0.06.
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    return torch.mm(hidden, head.T).float()


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the fp32 tensor `total` in place. The factors may be 16-bit."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif has_fp32_matmul_output(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def _columns(labels: Tensor, logits: Tensor) -> Tensor:
    """Returns the labels as [tokens, 1]. One that is on another rank becomes an arbitrary column."""
    return labels.clamp(0, logits.shape[1] - 1)[:, None]


def _statistics(logits: Tensor, labels: Tensor, *, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the label's log-prob, the entropy and the log-sum-exp, each [tokens], over the logits at hand."""
    top = logits.amax(dim=1, keepdim=True)
    shifted = (logits - top) / temperature
    mass, moment = shifted.exp().sum(dim=1), (shifted.exp() * shifted).sum(dim=1)
    chosen = (logits.gather(1, _columns(labels, logits)) - top)[:, 0] / temperature
    return chosen - mass.log(), mass.log() - moment / mass, top[:, 0] / temperature + mass.log()


def _statistics_in_place(logits: Tensor, labels: Tensor, *, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Computes `_statistics` with only one more tensor of the logits' size."""
    if temperature != 1:
        logits /= temperature
    log_probs, columns = logits.log_softmax(dim=1), _columns(labels, logits)
    chosen = log_probs.gather(1, columns)[:, 0]
    lse = logits.gather(1, columns)[:, 0] - chosen
    return chosen, -torch.exp(log_probs, out=logits).mul_(log_probs).sum(dim=1), lse


def _logits_grad(
    logits: Tensor,
    labels: Tensor,
    lse: Tensor,
    entropy: Tensor,
    log_prob_grad: Tensor,
    entropy_grad: Tensor | None,
    *,
    temperature: float,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the logits' gradient, from d log p(label) = onehot - p and d entropy = -p (log p + entropy)."""
    log_probs, factor = logits / temperature - lse[:, None], log_prob_grad[:, None]
    onehot = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    if entropy_grad is not None:
        factor = factor + (log_probs + entropy[:, None]) * entropy_grad[:, None]
    return ((onehot * log_prob_grad[:, None] - log_probs.exp() * factor) / temperature).to(dtype)


def _logits_grad_in_place(
    logits: Tensor,
    labels: Tensor,
    lse: Tensor,
    entropy: Tensor,
    log_prob_grad: Tensor,
    entropy_grad: Tensor | None,
    *,
    temperature: float,
    dtype: torch.dtype,
) -> Tensor:
    """Computes `_logits_grad` with at most one more fp32 tensor of the logits' size."""
    log_probs = torch.add(-lse[:, None], logits, alpha=1 / temperature, out=logits)
    factor, columns = log_prob_grad[:, None] / -temperature, _columns(labels, logits)
    at_label = -factor * (columns == labels[:, None])
    if entropy_grad is not None:
        factor = (log_probs + entropy[:, None]).mul_(entropy_grad[:, None] / -temperature).add_(factor)
    gradient = log_probs.exp_().mul_(factor)
    del factor
    return gradient.scatter_add_(1, columns, at_label).to(dtype)


_STATISTICS = Compiled(_statistics, _statistics_in_place)
_LOGITS_GRAD = Compiled(_logits_grad, _logits_grad_in_place)


def _over_ranks(chosen: Tensor, entropy: Tensor, lse: Tensor, is_local: Tensor, ranks: Any) -> tuple[Tensor, ...]:
    """Turns each rank's `_statistics` into those of the whole vocabulary."""
    by_rank = lse.new_zeros(ranks.size(), len(lse))
    by_rank[ranks.rank()] = lse
    dist.all_reduce(by_rank, group=ranks)
    whole_lse = by_rank.logsumexp(dim=0)
    log_share = lse - whole_lse  # Of the probability, on this rank.
    terms = torch.stack([(chosen + log_share).where(is_local, 0), log_share.exp() * (entropy - log_share)])
    dist.all_reduce(terms, group=ranks)
    return terms[0].clone(), terms[1].clone(), whole_lse


class _ChunkedLogProbs(torch.autograd.Function):
    """Saves no logits. Its backward pass recomputes each chunk's."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, labels: Tensor, settings: LogProbSettings
    ) -> tuple[Tensor, Tensor]:
        statistics = _STATISTICS if settings.compiles else _STATISTICS.plain
        chunks = [
            statistics(fp32_logits(head, states), chunk_labels, temperature=settings.temperature)
            for states, chunk_labels in zip(
                hidden.split(settings.chunk_size), labels.split(settings.chunk_size), strict=True
            )
        ]
        chosen, entropy, lse = map(torch.cat, zip(*chunks, strict=True))
        if settings.ranks and settings.ranks.size() > 1:
            is_local = (labels >= 0) & (labels < len(head))
            chosen, entropy, lse = _over_ranks(chosen, entropy, lse, is_local, settings.ranks)
        ctx.set_materialize_grads(False)  # Most losses have no entropy term.
        ctx.save_for_backward(hidden, head, labels, lse, entropy)
        ctx.settings = settings
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, log_prob_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, head, labels, lse, entropy), settings = ctx.saved_tensors, ctx.settings
        log_prob_grad = torch.zeros_like(lse) if log_prob_grad is None else log_prob_grad
        per_token = labels, lse, entropy, log_prob_grad, entropy_grad
        logits_grad = _LOGITS_GRAD if settings.compiles else _LOGITS_GRAD.plain
        hidden_grad = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        head_grad = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), settings.chunk_size):
            chunk = slice(start, start + settings.chunk_size)
            gradient = logits_grad(
                fp32_logits(head, hidden[chunk]),
                *(None if tensor is None else tensor[chunk].contiguous() for tensor in per_token),
                temperature=settings.temperature,
                dtype=hidden.dtype,
            )
            if hidden_grad is not None:
                torch.mm(gradient, head, out=hidden_grad[chunk])
            if head_grad is not None:
                add_product(head_grad, gradient.T, hidden[chunk])
            del gradient
        return hidden_grad, head_grad, None, None
