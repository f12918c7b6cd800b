"""Wraps Megatron's distributed optimizer, in which each data-parallel rank updates one slice of a flat buffer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from torch import Tensor

from workers.training.backend import MOMENTS


@dataclass(frozen=True)
class Shard:
    """The slice of one weight that this rank updates, with its optimizer state."""

    weight: Tensor
    start: int  # Where the slice starts in the flattened weight.
    master: Tensor  # fp32
    state: dict[str, Tensor]  # AdamW's moments and step.


class Optimizer:
    """AdamW with fp32 master weights, sharded over the data-parallel ranks."""

    def __init__(self, wrapped: Any, config: Any, multiples: Mapping[Tensor, float]) -> None:
        """Builds the optimizer for `wrapped`, which is Megatron's `DistributedDataParallel`.

        `multiples` has the multiple of the rate at which each weight trains.
        """
        self.wrapped = wrapped
        self.clip_norm = config.clip_grad
        with torch.no_grad():  # Otherwise its views of fp32 weights are not leaves, as PyTorch's optimizers require.
            # With Megatron's default overrides, norms and biases would not decay.
            self.chain = get_megatron_optimizer(config, [wrapped], config_overrides=_rate_overrides(multiples))
        self.optimizers = [optimizer for optimizer in self.chain.chained_optimizers if not optimizer.is_stub_optimizer]
        for optimizer in self.optimizers:
            optimizer.optimizer = _with_torch_adamw(optimizer.optimizer, config)
        self.shards = [shard for optimizer in self.optimizers for shard in _local_shards(optimizer)]

    @torch.no_grad()
    def clip_gradients(self, loss_scale: float) -> float:
        """Unscales and clips the gradients, and returns their norm before clipping."""
        self.chain.prepare_grads()
        norm = self.chain.get_grad_norm() / loss_scale
        self.wrapped.scale_gradients(min(self.clip_norm / (norm + 1e-6), 1.0) / loss_scale)
        self.chain.prepare_grads()  # The masters' gradients are copies, unless the buffer is in fp32.
        return norm

    def step(self, lr: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.optimizer.param_groups:
                group["lr"] = lr * group["lr_mult"]
        self.chain.step_with_ready_grads()

    def tensors(self) -> Iterator[Tensor]:
        """Yields the master weights and AdamW's moments."""
        for optimizer in self.optimizers:
            yield from (shard for group in optimizer.optimizer.param_groups for shard in group["params"])
        for shard in self.shards:
            yield from (shard.master, *(shard.state[name] for name in MOMENTS))


def _rate_overrides(multiples: Mapping[Tensor, float]) -> dict[Any, Any]:
    """Returns the overrides by which Megatron makes a parameter group for each multiple of the rate but 1."""

    def weights_at(multiple: float) -> Any:
        return ParamKey(predicate=ParamPredicate(str(multiple), lambda weight: multiples[weight] == multiple))

    return {weights_at(multiple): {"lr_mult": multiple} for multiple in set(multiples.values()) - {1}}


def _with_torch_adamw(inner: Any, config: Any) -> Any:
    """Replaces Megatron's choice of AdamW by PyTorch's.

    Megatron takes Transformer Engine's or Apex's where it finds one, and each stores its state differently.
    """
    if isinstance(inner, HybridDeviceOptimizer):
        inner.gpu_optimizer = inner.gpu_optimizer and _with_torch_adamw(inner.gpu_optimizer, config)
        return inner
    groups, betas = (
        [{name: group[name] for name in ("params", "lr_mult")} for group in inner.param_groups],
        (config.adam_beta1, config.adam_beta2),
    )
    adamw = torch.optim.AdamW(groups, config.lr, betas, config.adam_eps, config.weight_decay, fused=True)
    for hook in inner._optimizer_step_post_hooks.values():  # One may copy the masters back to the weights.
        adamw.register_step_post_hook(hook)
    return adamw


def _local_shards(optimizer: Any) -> Iterator[Shard]:
    """Yields this rank's shards, and creates their AdamW state at once, so that a checkpoint can be loaded into it."""
    inner = optimizer.optimizer
    adamws = getattr(inner, "sub_optimizers", [inner])
    adamw_by_master = {master: adamw for adamw in adamws for group in adamw.param_groups for master in group["params"]}
    for weight, (group, number) in optimizer.model_param_group_index_map.items():
        stepped = inner.param_groups[group]["params"][number]
        master = getattr(inner, "param_to_inner_param", {}).get(stepped, stepped)
        state = adamw_by_master[master].state[master]
        state.update({name: torch.zeros_like(master) for name in MOMENTS}, step=torch.zeros((), device=master.device))
        yield Shard(weight, optimizer._get_model_param_range_map(weight)["param"].start, master.detach(), state)
