"""Megatron's distributed optimizer: each data-parallel rank steps one stretch of a flat buffer of weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer
from torch import Tensor

from workers.training.backend import MOMENTS


@dataclass(frozen=True)
class Shard:
    """The stretch of one weight that this rank steps."""

    weight: Tensor
    start: int  # In the flattened weight.
    master: Tensor  # fp32
    state: dict[str, Tensor]  # AdamW's.


class Optimizer:
    def __init__(self, wrapped: Any, config: Any) -> None:
        """`wrapped` is Megatron's `DistributedDataParallel`."""
        self.wrapped = wrapped
        self.clip_norm = config.clip_grad
        with torch.no_grad():  # Or its views of fp32 weights are no leaves, which PyTorch's optimizers insist on.
            # Without the empty overrides, norms and biases would not decay.
            self.chain = get_megatron_optimizer(config, [wrapped], config_overrides={})
        self.links = [link for link in self.chain.chained_optimizers if not link.is_stub_optimizer]
        for link in self.links:
            link.optimizer = _with_torch_adamw(link.optimizer, config)
        self.shards = [shard for link in self.links for shard in _shards_of(link)]

    @torch.no_grad()
    def clip_gradients(self, loss_scale: float) -> float:
        """The norm of the whole gradient, before clipping and without the loss scale."""
        self.chain.prepare_grads()
        norm = self.chain.get_grad_norm() / loss_scale
        self.wrapped.scale_gradients(min(self.clip_norm / (norm + 1e-6), 1.0) / loss_scale)
        self.chain.prepare_grads()  # They are copies, unless the buffer is in fp32.
        return norm

    def step(self, lr: float) -> None:
        for link in self.links:
            for group in link.optimizer.param_groups:
                group["lr"] = lr
        self.chain.step_with_ready_grads()

    def tensors(self) -> Iterator[Tensor]:
        for link in self.links:
            yield from (shard for group in link.optimizer.param_groups for shard in group["params"])
        for shard in self.shards:
            yield from (shard.master, *(shard.state[name] for name in MOMENTS))


def _with_torch_adamw(inner: Any, config: Any) -> Any:
    """Megatron takes Transformer Engine's or Apex's where it finds one, and each keeps its state differently."""
    if isinstance(inner, HybridDeviceOptimizer):
        inner.gpu_optimizer = inner.gpu_optimizer and _with_torch_adamw(inner.gpu_optimizer, config)
        return inner
    groups, betas = [{"params": own["params"]} for own in inner.param_groups], (config.adam_beta1, config.adam_beta2)
    adamw = torch.optim.AdamW(groups, config.lr, betas, config.adam_eps, config.weight_decay, fused=True)
    for hook in inner._optimizer_step_post_hooks.values():  # One may copy the masters back to the weights.
        adamw.register_step_post_hook(hook)
    return adamw


def _shards_of(link: Any) -> Iterator[Shard]:
    """AdamW's state is made now, so that a checkpoint can fill it."""
    inner = link.optimizer
    adamws = getattr(inner, "sub_optimizers", [inner])
    adamw_of = {master: own for own in adamws for group in own.param_groups for master in group["params"]}
    for weight, (group, number) in link.model_param_group_index_map.items():
        stepped = inner.param_groups[group]["params"][number]
        master = getattr(inner, "param_to_inner_param", {}).get(stepped, stepped)
        state = adamw_of[master].state[master]
        state.update({name: torch.zeros_like(master) for name in MOMENTS}, step=torch.zeros((), device=master.device))
        yield Shard(weight, link._get_model_param_range_map(weight)["param"].start, master.detach(), state)
