"""The gated activation of an MLP, `silu(gate) * up`, fused. It computes in fp32, and saves only its inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from workers.models.compiled import Compiled


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`. All are [tokens, width]."""
    return _FromSavedInputs.apply(_swiglu, _swiglu_backward, gate, up)


def joined_swiglu(gate_up: Tensor, weights: Tensor | None = None) -> Tensor:
    """Maps the gate and then the up projection, [tokens, 2 x width], to [tokens, width], times `weights`, [tokens]."""
    return _FromSavedInputs.apply(_joined_swiglu, _joined_swiglu_backward, gate_up, weights)


def is_silu(activation: Callable[[Tensor], Tensor]) -> bool:
    """Returns whether a model's activation is SiLU, for which Transformers has several classes."""
    probe = torch.linspace(-4, 4, 9, device="cpu")
    return torch.allclose(activation(probe.clone()), silu(probe))


@Compiled
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (silu(gate.float()) * up).to(gate.dtype)


@Compiled
def _swiglu_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = gate.float().sigmoid()
    gate_grad = sigmoid * (1 + gate * (1 - sigmoid)) * up * gradient
    return gate_grad.to(gate.dtype), (sigmoid * gate * gradient).to(up.dtype)


@Compiled
def _joined_swiglu(gate_up: Tensor, weights: Tensor | None) -> Tensor:
    gated = _swiglu.function(*gate_up.float().chunk(2, dim=1))
    return (gated if weights is None else gated * weights[:, None]).to(gate_up.dtype)


@Compiled
def _joined_swiglu_backward(gradient: Tensor, gate_up: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    gate, up = gate_up.float().chunk(2, dim=1)
    weighted = gradient if weights is None else gradient.float() * weights[:, None]
    gate_up_grad = torch.cat([half.to(gate_up.dtype) for half in _swiglu_backward.function(weighted, gate, up)], dim=1)
    if weights is None:
        return gate_up_grad, None
    return gate_up_grad, (_swiglu.function(gate, up) * gradient).sum(dim=1).to(weights.dtype)


class _FromSavedInputs(torch.autograd.Function):
    """Runs `forward(*inputs)`, whose gradients are `backward(gradient, *inputs)`."""

    @staticmethod
    def forward(ctx: Any, forward: Compiled, backward: Compiled, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.compute_gradients = backward
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.compute_gradients(gradient.contiguous(), *ctx.saved_tensors)
