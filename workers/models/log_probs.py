"""Log-probs and entropy from hidden states, with logits for one chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from workers.device import has_fp32_matmul_output


def chunked_log_probs(
    head: nn.Module, hidden: Tensor, labels: Tensor, temperature: float, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """hidden [tokens, hidden] and labels [tokens] -> fp32 log-probs and entropy, each [tokens]. `head` has no bias."""
    return _Scores.apply(hidden, head.weight, head, labels, temperature, chunk_size)


def _distribution(head: nn.Module, hidden: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Log-probs and probabilities, each fp32 [chunk, vocabulary]. No third such tensor exists."""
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
    """total += left @ right, where `total` is fp32 and the factors may be 16-bit."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif has_fp32_matmul_output(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class _Scores(torch.autograd.Function):
    """The backward pass recomputes each chunk's logits, and turns them into their gradient in place."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, head: nn.Module, labels: Tensor, temperature: float, chunk_size: int
    ) -> tuple[Tensor, Tensor]:
        def score(hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            log_probs, probs = _distribution(head, hidden, temperature)
            return log_probs.gather(1, labels[:, None])[:, 0], -probs.mul_(log_probs).sum(dim=-1)

        chunks = map(score, hidden.split(chunk_size), labels.split(chunk_size))
        chosen, entropy = map(torch.cat, zip(*chunks, strict=True))
        ctx.set_materialize_grads(False)  # Most losses have no entropy term.
        ctx.save_for_backward(hidden, weight, labels, entropy)
        ctx.head, ctx.temperature, ctx.chunk_size = head, temperature, chunk_size
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, of_chosen: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, entropy = ctx.saved_tensors
        by_chosen = (torch.zeros_like(entropy) if of_chosen is None else of_chosen)[:, None] / ctx.temperature

        def of_logits(chunk: slice) -> Tensor:
            """d log p(label) = onehot - p, and d entropy = -p (log p + entropy)."""
            log_probs, probs = _distribution(ctx.head, hidden[chunk], ctx.temperature)
            factor = -by_chosen[chunk]
            if of_entropy is not None:
                by_entropy = -of_entropy[chunk, None] / ctx.temperature
                factor = log_probs.add_(entropy[chunk, None]).mul_(by_entropy).add_(factor)
            del log_probs
            return probs.mul_(factor).scatter_add_(1, labels[chunk, None], by_chosen[chunk]).to(hidden.dtype)

        of_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), ctx.chunk_size):
            chunk = slice(start, start + ctx.chunk_size)
            gradient = of_logits(chunk)
            if of_hidden is not None:
                of_hidden[chunk] = gradient @ weight
            if of_weight is not None:
                _add_product(of_weight, gradient.T, hidden[chunk])
            del gradient
        return of_hidden, of_weight, None, None, None, None
