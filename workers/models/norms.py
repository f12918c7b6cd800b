"""Replaces Transformers' RMS norms by PyTorch's fused RMS norm."""

from typing import Any

from torch import nn


def fuse_norms(layers: nn.Module) -> None:
    """Replaces each RMS norm within `layers` by `nn.RMSNorm` with the same weight: one kernel in place of eight.

    Use it only for a family that sets `fuses_norms`.
    """
    modules: dict[str, Any] = dict(layers.named_modules())
    for name, norm in modules.items():
        if type(norm).__name__.endswith("RMSNorm") and not isinstance(norm, nn.RMSNorm):
            fused = nn.RMSNorm(norm.weight.shape, norm.variance_epsilon, device="meta")
            fused.weight = norm.weight
            layers.set_submodule(name, fused)
