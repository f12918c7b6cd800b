"""AdamW on a rank's shards, with clipping and offload.

Both work on the local tensors. Given DTensors, PyTorch would first derive each operand's sharding in Python.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from conf.actor_schema import OptimConfig
from workers.device import Device
from workers.training.backend import MOMENTS
from workers.training.fsdp.sharding import local


class ShardAdamW(torch.optim.AdamW):
    """PyTorch's fused AdamW. Its state is sharded as the weights are, and its kernel is given only the shards."""

    def __init__(self, trained: dict[str, nn.Parameter], multiples: Mapping[str, float], **settings: Any) -> None:
        """A weight that is named in `multiples` trains at that multiple of the rate."""
        super().__init__(trained.values(), fused=True, **settings)
        self.by_multiple: dict[float, list[Any]] = defaultdict(list)
        for name, weight in trained.items():
            self.by_multiple[multiples.get(name, 1.0)].append(weight)

    def complete_state(self) -> list[dict[str, Tensor]]:
        """Returns each weight's state. Before the first step, it is created as the zeros that AdamW starts from."""
        weights = self.param_groups[0]["params"]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update({name: torch.zeros_like(weight) for name in MOMENTS})
                self.state[weight]["step"] = torch.zeros((), device=local(weight).device)
        return [self.state[weight] for weight in weights]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        self.complete_state()
        for multiple, weights in self.by_multiple.items():
            states = [self.state[weight] for weight in weights]
            adamw(
                params=[local(weight) for weight in weights],
                grads=[local(weight.grad) for weight in weights],
                exp_avgs=[local(state["exp_avg"]) for state in states],
                exp_avg_sqs=[local(state["exp_avg_sq"]) for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                lr=multiple * group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in ("weight_decay", "eps", "fused", "amsgrad", "maximize")},
            )


class Optimizer:
    def __init__(self, trained: dict[str, nn.Parameter], config: OptimConfig, multiples: Mapping[str, float]) -> None:
        self.trained = trained
        self.clip_norm = config.clip_grad
        betas = (config.betas[0], config.betas[1])
        self.adamw = ShardAdamW(trained, multiples, betas=betas, weight_decay=config.weight_decay)

    @torch.no_grad()
    def clip_gradients(self, loss_scale: float) -> float:
        """Unscales and clips the gradients, and returns their global norm after unscaling and before clipping."""
        shards = []
        for weight in self.trained.values():
            # AdamW skips a None gradient, which would make decay and momentum depend on what the batch held.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            elif loss_scale != 1:
                local(weight.grad).div_(loss_scale)
            shards.append(local(weight.grad))
        norm = nn.utils.get_total_norm(shards)
        if isinstance(weight, DTensor):  # Either every trained weight is sharded, or none is.
            dist.all_reduce(norm.square_(), group=weight.device_mesh.get_group("shard"))
            norm.sqrt_()
        torch._foreach_mul_(shards, (self.clip_norm / (norm + 1e-6)).clamp(max=1))  # As in `clip_grad_norm_`.
        return norm.item()

    def step(self, lr: float) -> None:
        """Brings any offloaded state back to the weights' device, and takes one AdamW step."""
        device = local(next(iter(self.trained.values()))).device
        for state in self.adamw.state.values():
            state.update({name: tensor.to(device, non_blocking=True) for name, tensor in state.items()})
        self.adamw.param_groups[0]["lr"] = lr
        self.adamw.step()

    def offload(self, device: Device) -> None:
        """Moves AdamW's state to the host, until the next step."""
        entries = [(state, name) for state in self.adamw.state.values() for name in state]
        for (state, name), copy in zip(entries, device.to_host(state[name] for state, name in entries), strict=True):
            state[name] = copy

    def state(self) -> dict[str, Tensor]:
        """Returns AdamW's state tensors by name. They are not copies, so loading fills them in place."""
        states = zip(self.trained, self.adamw.complete_state(), strict=True)
        return {f"{name}.{kind}": tensor for name, state in states for kind, tensor in state.items()}
