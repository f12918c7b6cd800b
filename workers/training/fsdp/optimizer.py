"""AdamW on a rank's shards, with clipping and offload."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from conf.schema import OptimConfig
from workers.device import Device
from workers.training.backend import MOMENTS
from workers.training.fsdp.sharding import local


class Optimizer:
    def __init__(self, trained: dict[str, nn.Parameter], config: OptimConfig) -> None:
        self.trained = trained
        self.clip_norm = config.clip_grad
        betas = (config.betas[0], config.betas[1])
        self.adamw = torch.optim.AdamW(trained.values(), betas=betas, weight_decay=config.weight_decay, fused=True)

    @torch.no_grad()
    def clip_gradients(self, loss_scale: float) -> float:
        """Unscales and clips the gradients, and returns their global norm after unscaling and before clipping."""
        for weight in self.trained.values():
            # AdamW skips a None gradient, which would make decay and momentum depend on what the batch held.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            elif loss_scale != 1:
                local(weight.grad).div_(loss_scale)
        norm = nn.utils.clip_grad_norm_(self.trained.values(), self.clip_norm)
        return (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()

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
        """Returns AdamW's state tensors by name. They are not copies, so loading fills them in place.

        Before the first step, they are created as the zeros that AdamW would start from.
        """
        for weight in self.trained.values():
            if not self.adamw.state[weight]:
                self.adamw.state[weight].update({name: torch.zeros_like(weight) for name in MOMENTS})
                self.adamw.state[weight]["step"] = torch.zeros((), device=local(weight).device)
        return {
            f"{name}.{kind}": tensor
            for name, weight in self.trained.items()
            for kind, tensor in self.adamw.state[weight].items()
        }
