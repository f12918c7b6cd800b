"""Passes tensors to an engine's own `load_weights`, and detects those that it silently skips."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from workers.liveness import progress
from workers.models.engine_inputs import STACKED_EXPERTS, EngineQuirks
from workers.models.split_experts import split_experts
from workers.rollout.servers.ipc_bucket import IpcBucket


class _CopyDetector(TorchDispatchMode):
    """Notes whether any `copy_` runs while it is active."""

    has_copied = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_copied |= operator is torch.ops.aten.copy_.default
        return operator(*args, **(kwargs or {}))


def _in_engine_layout(name: str, tensor: Tensor, quirks: EngineQuirks) -> list[tuple[str, Tensor]]:
    """Returns the named tensors that the engine's `load_weights` takes for one of Transformers' weights."""
    if quirks.splits_experts and name.endswith(STACKED_EXPERTS):
        return list(split_experts(name, tensor).items())
    return [(name, tensor.mT if name.endswith(quirks.transposed_weights) else tensor)]


@torch.no_grad()
def load_bucket(
    model: Any,
    bucket: IpcBucket,
    device: torch.device,
    quirks: EngineQuirks,
    shortcut: Callable[[str, Tensor], bool] = lambda *_: False,
) -> None:
    """Loads a bucket into the engine's model, and raises ValueError for a tensor that the model does not copy.

    `shortcut` is offered each tensor first, in Transformers' layout, and returns whether it has loaded it.
    """
    for name, view in bucket.open().items():
        tensor = view.to(device, copy=True)  # vLLM keeps it until the rest of its layer has come.
        engine_name = quirks.weight_name(name)
        with _CopyDetector() as detector:
            if not shortcut(engine_name, tensor):
                model.load_weights(_in_engine_layout(engine_name, tensor, quirks))
        if not detector.has_copied:
            raise ValueError(f"The engine did not take {name}.")
        progress.tick()
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()  # The sender is about to reuse the block.
