"""The rotary embedding of queries and keys, fused with their RMS norms if they have any."""

from typing import Any

import torch
from torch import Tensor

from workers.models.compiled import Compiled


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, norms: Any = None) -> tuple[Tensor, Tensor]:
    """Rotates the two halves of each head into each other, as Llama does. It computes in fp32.

    `query`, `key` and the results are [tokens, heads, dim], and `cos` and `sin` are [tokens, dim]. `norms` is a pair of
    `nn.RMSNorm` that apply first.
    """
    weights, eps = ([norm.weight for norm in norms], norms[0].eps) if norms else ([None, None], None)
    return _Rotation.apply(query, key, cos.contiguous(), sin.contiguous(), *weights, eps)


def _swap_halves(states: Tensor) -> Tensor:
    return states.unflatten(-1, (2, -1)).flip(-2).flatten(-2)


def _tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Returns both as fp32 [tokens, 1, dim], with the first half of `sin` negated."""
    is_first_half = torch.arange(sin.shape[1], device=sin.device) < sin.shape[1] // 2
    return cos.float()[:, None], torch.where(is_first_half, -sin, sin).float()[:, None]


def _inverse_rms(states: Tensor, eps: float) -> Tensor:
    return (states.square().mean(dim=-1, keepdim=True) + eps).rsqrt()


@Compiled
def _rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, query_weight: Any, key_weight: Any, eps: float | None
) -> tuple[Tensor, Tensor]:
    cos, sin = _tables(cos, sin)

    def forward(states: Tensor, weight: Tensor) -> Tensor:
        weighted = states.float() if eps is None else states.float() * weight
        rotated = weighted * cos + _swap_halves(weighted) * sin
        return (rotated if eps is None else rotated * _inverse_rms(states.float(), eps)).to(states.dtype)

    return forward(query, query_weight), forward(key, key_weight)


@Compiled
def _rotate_backward(
    query_grad: Tensor,
    key_grad: Tensor,
    cos: Tensor,
    sin: Tensor,
    query: Any,
    key: Any,
    *,
    query_weight: Any,
    key_weight: Any,
    eps: float | None,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of the query, its norm's weight, the key, and its norm's weight."""
    cos, sin = _tables(cos, sin)

    def backward(gradient: Tensor, states: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        unrotated = gradient * cos + _swap_halves(gradient) * _swap_halves(sin)
        if eps is None:
            return unrotated.to(gradient.dtype), None
        scale = _inverse_rms(states.float(), eps)
        normalized, weighted = states * scale, unrotated * weight
        states_grad = (weighted - normalized * (weighted * normalized).mean(dim=-1, keepdim=True)) * scale
        return states_grad.to(states.dtype), (unrotated * normalized).sum(dim=(0, 1)).to(weight.dtype)

    return *backward(query_grad, query, query_weight), *backward(key_grad, key, key_weight)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, query_weight: Any, key_weight: Any, eps: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.eps, states = eps, (None, None) if eps is None else (query, key)
        ctx.save_for_backward(cos, sin, *states, query_weight, key_weight)
        return _rotate(query, key, cos, sin, query_weight=query_weight, key_weight=key_weight, eps=eps)

    @staticmethod
    def backward(ctx: Any, query_grad: Tensor, key_grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, query_weight, key_weight = ctx.saved_tensors
        gradients = query_grad.contiguous(), key_grad.contiguous()
        query_grad, query_weight_grad, key_grad, key_weight_grad = _rotate_backward(
            *gradients, *saved, query_weight=query_weight, key_weight=key_weight, eps=ctx.eps
        )
        return query_grad, key_grad, None, None, query_weight_grad, key_weight_grad, None
