"""Replaces Transformers' RMS norms by PyTorch's fused one."""

from typing import Any

from torch import nn


def fuse_norms(layers: nn.Module) -> None:
    """PyTorch's norm is one call where Transformers' is eight."""
    modules: dict[str, Any] = dict(layers.named_modules())
    for name, norm in modules.items():
        if type(norm).__name__.endswith("RMSNorm") and not isinstance(norm, nn.RMSNorm):
            fused = nn.RMSNorm(norm.weight.shape, norm.variance_epsilon, device="meta")
            fused.weight = norm.weight
            layers.set_submodule(name, fused)
