"""The training backend for a model that fits on one device."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Generic

import torch

from conf.schema import OptimConfig
from workers.batch import Group, Objective, Output
from workers.device import Device
from workers.models.checkpoint import save_model
from workers.models.group_model import GroupModel
from workers.models.packing import pack
from workers.training.backend import PassResult, UpdateResult
from workers.training.micro_batches import MicroBatchLimit, micro_batches


class SingleDeviceBackend(Generic[Output]):
    def __init__(self, root: GroupModel, device: Device, optim: OptimConfig | None) -> None:
        """Without `optim` the model only scores."""
        self.root = root
        self.device = device
        if optim is not None:
            self.clip_norm = optim.clip_grad
            self.trained = [weight for weight in root.parameters() if weight.requires_grad]
            betas = (optim.betas[0], optim.betas[1])
            self.optimizer = torch.optim.AdamW(self.trained, betas=betas, weight_decay=optim.weight_decay, fused=True)

    @torch.no_grad()
    def score(self, groups: Sequence[Group], limit: MicroBatchLimit) -> PassResult[Output]:
        passes = [(self._on_host(output), tokens) for output, tokens in self._forward(groups, limit)]
        return PassResult([output for output, _ in passes], sum(tokens for _, tokens in passes))

    def update(
        self, groups: Sequence[Group], limit: MicroBatchLimit, objective: Objective[Output], learning_rate: float
    ) -> UpdateResult[Output]:
        outputs, metrics, total_tokens, done = [], {"loss": 0.0}, 0, 0
        self.root.train()
        for output, tokens in self._forward(groups, limit):
            loss, shares = objective(range(done, done + len(output[0])), output)
            # It has no gradient when only the vision side trains and these rows have no image.
            if loss.requires_grad:
                loss.backward()
            for name, share in {**shares, "loss": loss}.items():
                metrics[name] = metrics.get(name, 0.0) + share.item()
            outputs.append(self._on_host(output))
            total_tokens += tokens
            done += len(output[0])
        self.root.eval()

        metrics["grad_norm"] = self._clip_gradients()
        applied = math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])
        if applied:
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        return UpdateResult(outputs, total_tokens, metrics, applied)

    def save(self, folder: Path) -> None:
        save_model(self.root.model, folder)

    def _forward(self, groups: Sequence[Group], limit: MicroBatchLimit) -> Iterator[tuple[Output, int]]:
        """Each micro-batch's output, and how many tokens it fed."""
        for batch in micro_batches(groups, limit, self.root.config.share_prefix):
            row = pack(batch, self.root.device)
            with self.device.autocast():
                output = self.root(row)
            yield output, len(row.inputs.token_ids)

    def _on_host(self, output: Output) -> Output:
        return type(output)(*(tensor.detach().cpu() for tensor in output))

    def _clip_gradients(self) -> float:
        for weight in self.trained:
            # AdamW passes over None, which would make decay and momentum depend on which rows came.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return torch.nn.utils.clip_grad_norm_(self.trained, self.clip_norm).item()
