"""The FSDP2 backend, for any number of ranks."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Generic

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from conf.schema import OptimConfig
from workers.batch import Objective, Output
from workers.models.group_model import GroupModel
from workers.models.source import ModelSource, named_weights
from workers.rank import ModelSpec, Rank
from workers.training import shard_files
from workers.training.backend import RankUpdate
from workers.training.balance import MicroBatch
from workers.training.fsdp.optimizer import Optimizer
from workers.training.fsdp.rows import own_row
from workers.training.fsdp.sharding import fill, shard


class FSDPBackend(Generic[Output]):
    def __init__(
        self, root: GroupModel, source: ModelSource, spec: ModelSpec, rank: Rank, optim: OptimConfig | None
    ) -> None:
        """`root` is still on the meta device. Without `optim` the model only scores."""
        self.root = root
        self.spec = spec
        self.rank = rank
        if spec.fsdp.full_determinism:
            spec.device.make_deterministic()
        if optim is None:
            root.requires_grad_(False)
        self.units = shard(root, spec, rank)
        self.sequence_ranks = None
        if spec.sequence_size > 1:
            self.sequence_ranks = rank.mesh("sequence", spec.sequence_size).get_group("sequence")
        rank.take_turn(self)
        fill(root, source, spec)
        self._is_parked = False
        self.weights = named_weights(root.model)  # This rank's shards.
        self.trained = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        self.optimizer = optim and Optimizer(self.trained, optim, spec.device.compute_dtype)

    @torch.no_grad()
    def score(self, batches: Sequence[MicroBatch]) -> list[Output]:
        self._wake()
        outputs = [self.root(own_row(batch, self.root, self.sequence_ranks)) for batch in batches]
        self._reshard()
        return [_on_host(output) for output, batch in zip(outputs, batches, strict=True) if batch.groups]

    def update(self, batches: Sequence[MicroBatch], objective: Objective[Output], rate: float) -> RankUpdate[Output]:
        assert self.optimizer
        self._wake()
        while True:
            outputs, shares = self._accumulate(batches, objective, self.optimizer.loss_scale)
            grad_norm = self.optimizer.clip_gradients()
            has_finite_loss = self._everywhere(math.isfinite(shares["loss"]))
            applied = has_finite_loss and math.isfinite(grad_norm)
            if applied:
                self.optimizer.step(rate)
            self.optimizer.adamw.zero_grad()
            self.spec.device.synchronize()  # Or the next phase would be charged with this one's time.
            # An overflow in fp16 costs a second pass, not the update.
            if applied or not has_finite_loss or not self.optimizer.lower_loss_scale():
                return RankUpdate(outputs, shares, grad_norm, applied)

    @torch.no_grad()
    def gather(self, names: Sequence[str]) -> dict[str, Tensor]:
        device, gathered = self.spec.device, {}
        for name in names:
            own = self.weights[name].detach().to(device.kind, device.compute_dtype)
            if isinstance(own, DTensor):
                own = own.full_tensor() if own.device_mesh.size(-1) > 1 else own.to_local()
            gathered[name] = own
        return gathered

    def save(self, folder: Path, with_optimizer: bool) -> None:
        shard_files.save(self._state(with_optimizer), folder, self.rank.size)

    def load(self, folder: Path) -> None:
        shard_files.load(self._state(with_optimizer=True), folder, self.rank.size)

    def rest(self) -> None:
        config = self.spec.fsdp
        if config.param_offload and not config.offload_policy:
            self.root.to("cpu")
            self._is_parked = True
        if config.optimizer_offload and self.optimizer:
            self.optimizer.move_moments("cpu")

    def _wake(self) -> None:
        self.rank.take_turn(self)
        if self._is_parked:
            self.root.to(self.spec.device.kind)
            self._is_parked = False

    def _accumulate(
        self, batches: Sequence[MicroBatch], objective: Objective[Output], scale: float
    ) -> tuple[list[Output], dict[str, float]]:
        outputs, totals = [], {"loss": 0.0}
        self.root.train()
        for batch in batches:
            output = self.root(own_row(batch, self.root, self.sequence_ranks))
            # A zero that depends on the model: every rank goes back through it, whatever its loss.
            loss = output[0][:0].sum()
            if batch.groups:
                own_loss, shares = objective(batch.responses, output)
                loss = loss + own_loss
                for name, share in {**shares, "loss": own_loss}.items():
                    totals[name] = totals.get(name, 0.0) + share.item()
                outputs.append(_on_host(output))
            # It has no gradient when only the vision side trains and no rank's rows have an image.
            if loss.requires_grad:
                (loss * scale).backward()
        self.root.eval()
        self._reshard()
        return outputs, totals

    def _reshard(self) -> None:
        """Only a backward pass does this by itself."""
        for unit in self.units:
            unit.reshard()

    def _everywhere(self, holds_here: bool) -> bool:
        exceptions = torch.tensor(float(not holds_here))
        if self.rank.size > 1:
            dist.all_reduce(exceptions)
        return not exceptions

    def _state(self, with_optimizer: bool) -> dict[str, Tensor]:
        """A LoRA base is not saved: it is the checkpoint that the run started from."""
        self.rank.take_turn(self)  # Moments that are made here must be offloaded like any others.
        weights = self.trained if self.spec.config.uses_lora else self.weights
        state = {shard_files.WEIGHTS + name: weight.detach() for name, weight in weights.items()}
        if with_optimizer and self.optimizer:
            state |= {shard_files.OPTIMIZER + name: tensor for name, tensor in self.optimizer.state().items()}
        return state


def _on_host(output: Output) -> Output:
    return type(output)(*(tensor.detach().cpu() for tensor in output))
