"""Applies any formula to the logits, with those of only one chunk of tokens at a time, in the backward pass too."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workers.models.log_probs import add_product, fp32_logits


class Chunk(NamedTuple):
    """Some tokens, and what to compute from their logits."""

    tokens: Tensor  # [chunk]: their indices
    formula: Callable[[Tensor], Tensor]  # From fp32 logits, [chunk, vocabulary], to [fields, chunk].


def map_logits(head: Tensor, hidden: Tensor, chunks: Sequence[Chunk], fields: int) -> Tensor:
    """Returns the formulas' results, fp32 [fields, tokens]. `head` is [vocabulary, hidden]."""
    return _MappedLogits.apply(hidden, head, chunks, fields)


class _MappedLogits(torch.autograd.Function):
    """Saves no logits. Its backward pass recomputes each chunk's, and differentiates the formula there."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, chunks: Sequence[Chunk], fields: int) -> Tensor:
        results = hidden.new_zeros(fields, len(hidden), dtype=torch.float32)
        for tokens, formula in chunks:
            results[:, tokens] = formula(fp32_logits(head, hidden[tokens]))
        ctx.save_for_backward(hidden, head)
        ctx.chunks = chunks
        return results

    @staticmethod
    def backward(ctx: Any, results_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head = ctx.saved_tensors
        hidden_grad = torch.zeros_like(hidden) if ctx.needs_input_grad[0] else None
        head_grad = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for tokens, formula in ctx.chunks:
            logits = fp32_logits(head, hidden[tokens]).requires_grad_()
            with torch.enable_grad():
                gradient = torch.autograd.grad(formula(logits), logits, results_grad[:, tokens])[0].to(hidden.dtype)
            if hidden_grad is not None:
                hidden_grad[tokens] = gradient @ head
            if head_grad is not None:
                add_product(head_grad, gradient.T, hidden[tokens])
            del logits, gradient
        return hidden_grad, head_grad, None, None
