"""AdamW on a rank's shards, with clipping, offload and the loss scale that fp16 needs."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from conf.schema import OptimConfig
from workers.training.fsdp.sharding import local

_MOMENTS = ("exp_avg", "exp_avg_sq")
FIRST_FP16_SCALE, SCALE_GROWTH_UPDATES = 2.0**16, 200


class Optimizer:
    def __init__(self, trained: dict[str, nn.Parameter], config: OptimConfig, compute_dtype: torch.dtype) -> None:
        self.trained = trained
        self.clip_norm = config.clip_grad
        betas = (config.betas[0], config.betas[1])
        self.adamw = torch.optim.AdamW(trained.values(), betas=betas, weight_decay=config.weight_decay, fused=True)
        self.is_scaled = compute_dtype == torch.float16
        # The scale, and the updates since it last changed. A tensor, so that checkpoints hold it.
        self._scaling = torch.tensor([FIRST_FP16_SCALE, 0.0])

    @property
    def loss_scale(self) -> float:
        return self._scaling[0].item() if self.is_scaled else 1.0

    def lower_loss_scale(self) -> bool:
        """False if it can go no lower, so that an overflow is not the scale's doing."""
        if self.loss_scale <= 1:
            return False
        self._scaling = torch.tensor([max(self.loss_scale / 4, 1.0), 0.0])
        return True

    @torch.no_grad()
    def clip_gradients(self) -> float:
        """The norm of the whole gradient, before clipping and without the loss scale."""
        for weight in self.trained.values():
            # AdamW passes over None, which would make decay and momentum depend on which rows came.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            elif self.is_scaled:
                local(weight.grad).div_(self.loss_scale)
        norm = nn.utils.clip_grad_norm_(self.trained.values(), self.clip_norm)
        return (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()

    def step(self, rate: float) -> None:
        self.move_moments(local(next(iter(self.trained.values()))).device)
        self.adamw.param_groups[0]["lr"] = rate
        self.adamw.step()
        if self.is_scaled:
            self._scaling[1] += 1
            if self._scaling[1] == SCALE_GROWTH_UPDATES:
                self._scaling = torch.tensor([2 * self.loss_scale, 0.0])

    def move_moments(self, device: torch.device | str) -> None:
        for state in self.adamw.state.values():
            for name, tensor in state.items():
                state[name] = tensor.to(device)

    def state(self) -> dict[str, Tensor]:
        """The tensors themselves, so loading fills them in place. Before the first step they are AdamW's zeros."""
        for weight in self.trained.values():
            if not self.adamw.state[weight]:
                self.adamw.state[weight].update({name: torch.zeros_like(weight) for name in _MOMENTS})
                self.adamw.state[weight]["step"] = torch.zeros((), device=local(weight).device)
        moments = {
            f"{name}.{kind}": tensor
            for name, weight in self.trained.items()
            for kind, tensor in self.adamw.state[weight].items()
        }
        return {**moments, "loss_scale": self._scaling}
