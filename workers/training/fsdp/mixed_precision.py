"""Mixed precision without FSDP, for a single rank."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def cast_for_compute(weights: Iterable[nn.Parameter], dtype: torch.dtype) -> Iterator[None]:
    """Inside the block, the weights hold copies in `dtype`. Afterwards they hold their master values again.

    The gradients of all backward passes in the block are added up in fp32, and end up in each weight's `grad`.
    """
    masters = {weight: weight.detach() for weight in weights if weight.dtype != dtype}
    sums: dict[Tensor, Tensor] = {}

    def accumulate(weight: Tensor) -> None:
        gradient, weight.grad = weight.grad, None
        assert gradient is not None
        if weight in sums:
            sums[weight].add_(gradient)
        else:
            sums[weight] = gradient.float()

    hooks = []
    try:
        for weight, master in masters.items():
            weight.data = master.to(dtype)
            if weight.requires_grad:
                hooks.append(weight.register_post_accumulate_grad_hook(accumulate))
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for weight, master in masters.items():
            weight.data = master
    for weight in masters:
        if weight in sums:
            weight.grad = sums.pop(weight).to(weight.dtype)
