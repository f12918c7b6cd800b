"""Computes log-probs and entropy from hidden states, with the logits of only one chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from workers.device import has_fp32_matmul_output


def chunked_log_probs(
    head: nn.Module, hidden: Tensor, labels: Tensor, temperature: float, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """Returns the labels' log-probs and the entropy, each fp32 [tokens].

    `hidden` is [tokens, hidden], and `labels` is [tokens]. `head` must have no bias.
    """
    return _ChunkedLogProbs.apply(hidden, head.weight, head, labels, temperature, chunk_size)


def _distribution(head: nn.Module, hidden: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns log-probs and probabilities, each fp32 [chunk, vocabulary], without a third tensor of that size."""
    weight: Any = head.weight
    if has_fp32_matmul_output(hidden):  # In bf16, a logit of 20 is rounded by up to 0.06.
        logits = torch.mm(hidden.detach(), weight.T, out_dtype=torch.float32)
    else:
        logits = head(hidden.detach()).float()
    if temperature != 1:
        logits /= temperature
    log_probs = logits.log_softmax(dim=-1)
    return log_probs, torch.exp(log_probs, out=logits)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the fp32 tensor `total` in place. The factors may be 16-bit."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif has_fp32_matmul_output(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class _ChunkedLogProbs(torch.autograd.Function):
    """Saves no logits. Its backward pass recomputes each chunk's, and turns them into their gradient in place."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, head: nn.Module, labels: Tensor, temperature: float, chunk_size: int
    ) -> tuple[Tensor, Tensor]:
        def compute_chunk(hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            log_probs, probs = _distribution(head, hidden, temperature)
            return log_probs.gather(1, labels[:, None])[:, 0], -probs.mul_(log_probs).sum(dim=-1)

        chunks = map(compute_chunk, hidden.split(chunk_size), labels.split(chunk_size))
        chosen, entropy = map(torch.cat, zip(*chunks, strict=True))
        ctx.set_materialize_grads(False)  # Most losses have no entropy term.
        ctx.save_for_backward(hidden, weight, labels, entropy)
        ctx.head, ctx.temperature, ctx.chunk_size = head, temperature, chunk_size
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, log_prob_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, entropy = ctx.saved_tensors
        log_prob_factor = (torch.zeros_like(entropy) if log_prob_grad is None else log_prob_grad)[
            :, None
        ] / ctx.temperature

        def logits_grad(chunk: slice) -> Tensor:
            """Returns the logits' gradient, from d log p(label) = onehot - p and d entropy = -p (log p + entropy)."""
            log_probs, probs = _distribution(ctx.head, hidden[chunk], ctx.temperature)
            factor = -log_prob_factor[chunk]
            if entropy_grad is not None:
                entropy_factor = -entropy_grad[chunk, None] / ctx.temperature
                factor = log_probs.add_(entropy[chunk, None]).mul_(entropy_factor).add_(factor)
            del log_probs
            return probs.mul_(factor).scatter_add_(1, labels[chunk, None], log_prob_factor[chunk]).to(hidden.dtype)

        hidden_grad = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), ctx.chunk_size):
            chunk = slice(start, start + ctx.chunk_size)
            gradient = logits_grad(chunk)
            if hidden_grad is not None:
                hidden_grad[chunk] = gradient @ weight
            if weight_grad is not None:
                _add_product(weight_grad, gradient.T, hidden[chunk])
            del gradient
        return hidden_grad, weight_grad, None, None, None, None
