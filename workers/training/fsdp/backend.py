"""The FSDP2 backend, for any number of ranks."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from conf.actor_schema import OptimConfig
from workers.batch import Output
from workers.liveness import progress
from workers.models.loading.builder import ModelBuilder, named_weights
from workers.models.packed_model import PackedModel
from workers.models.routing import RoutedLayout, Routes, Routing
from workers.rank import RankContext
from workers.specs.model import ModelSpec
from workers.training import dcp
from workers.training.backend import LossAccumulator, Outputs, TrainingBackend
from workers.training.balance import MicroBatch
from workers.training.fsdp.accumulation import accumulating
from workers.training.fsdp.local_batch import local_batch
from workers.training.fsdp.mixed_precision import cast_for_compute
from workers.training.fsdp.optimizer import Optimizer
from workers.training.fsdp.sharding import fill, local, shard, shard_offset
from workers.training.loss_scale import LossScale
from workers.training.part_rates import rate_multiples


class FSDPBackend(TrainingBackend[Output]):
    """Trains a Transformers model with FSDP2, optionally with Ulysses sequence parallelism."""

    def __init__(
        self, root: PackedModel, builder: ModelBuilder, spec: ModelSpec, rank: RankContext, optim: OptimConfig | None
    ) -> None:
        """Shards `root`, which is still on the meta device, and loads its weights. Without `optim` it is frozen."""
        self.root = root
        self.hf_model = root.model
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
        rank.acquire_device(self)
        fill(root, builder, spec)
        self._is_offloaded = False
        self.weights = named_weights(root.model)  # This rank's shards.
        self.trained = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        self.loss_scale = LossScale(spec.device.compute_dtype)
        self.optimizer = optim and Optimizer(self.trained, optim, rate_multiples(root.model, root.family, optim))

    @torch.no_grad()
    def infer(self, batches: Sequence[MicroBatch], routes: list[Routes] | None = None) -> list[np.ndarray]:
        outputs = Outputs()
        with self._computing():
            for batch in batches:
                outputs.add(batch, self._forward(batch, routes))
        return outputs.download(self.spec.device)

    @torch.no_grad()
    def gather(self, names: Sequence[str]) -> dict[str, Tensor]:
        device, gathered = self.spec.device, {}
        for name in names:
            # An offloaded shard is cast after its upload, since a cast on the host would unpin it.
            weight = self.weights[name].detach().to(device.kind, non_blocking=True).to(device.compute_dtype)
            if isinstance(weight, DTensor):
                weight = weight.full_tensor() if weight.device_mesh.size(-1) > 1 else weight.to_local()
            gathered[name] = weight
        return gathered

    @torch.no_grad()
    def move_towards(self, targets: dict[str, Tensor], share: float) -> None:
        self._acquire_device()
        for name, target in targets.items():
            own, start = local(self.weights[name]), shard_offset(self.weights[name])
            own.lerp_(target[start : start + len(own)].to(own), share)

    def save(self, folder: Path, with_optimizer: bool) -> dict[Path, str]:
        return dcp.save(self._state(with_optimizer), folder, self.rank.size)

    def load(self, folder: Path) -> None:
        dcp.load(self._state(with_optimizer=True), folder, self.rank.size)

    def release_device(self) -> None:
        """Offloads the weights and the optimizer's state to the host, if the config asks for that."""
        config = self.spec.fsdp
        if config.param_offload and not config.offload_policy:
            # Not `root.to`: FSDP pads a shard on the host as soon as it has it, which may be before its copy ends.
            tensors = [*self.root.parameters(), *self.root.buffers()]
            copies = dict(zip(map(id, tensors), self.spec.device.to_host(map(Tensor.detach, tensors)), strict=True))
            self.root._apply(lambda tensor: copies.get(id(tensor), tensor))
            self._is_offloaded = True
        if config.optimizer_offload and self.optimizer:
            self.optimizer.offload(self.spec.device)

    def _acquire_device(self) -> None:
        self.rank.acquire_device(self)
        if self._is_offloaded:
            self.root.to(self.spec.device.kind, non_blocking=True)
            self._is_offloaded = False

    def _forward(self, batch: MicroBatch, routes: list[Routes] | None = None) -> Output:
        progress.tick()
        packed = local_batch(batch, self.root, self.sequence_ranks)
        head = [batch.head.apply_head] if batch.head and batch.groups else []
        if packed.inputs.experts is None and routes is None:
            return self.root(packed, *head)
        routing = Routing(packed.inputs.experts)
        output = self.root(replace(packed, layout=RoutedLayout(packed.layout, routing)), *head)
        if routes is not None:
            routes.append(routing.report(packed.inputs.first_token))
        return output

    def _backward(self, batches: Sequence[MicroBatch], losses: LossAccumulator) -> float:
        assert self.optimizer
        self.root.train()
        with self._computing():
            for batch in accumulating(batches, self.root, self.units, self.spec, self.rank.size):
                # The loss has no gradient if only the vision side trains and no rank has an image.
                if (loss := losses.add(batch, self._forward(batch))).requires_grad:
                    loss.backward()
        self.root.eval()
        return self.optimizer.clip_gradients(self.loss_scale.value)

    def _finish_update(self, lr: float | None) -> None:
        assert self.optimizer
        if lr is not None:
            self.optimizer.step(lr)
        self.optimizer.adamw.zero_grad()

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """Readies the weights for a pass over micro-batches, and afterwards frees their copies in the compute dtype."""
        self._acquire_device()
        with cast_for_compute(() if self.units else self.trained.values(), self.spec.device.compute_dtype):
            yield
        for unit in self.units:  # FSDP does this by itself only after a backward pass.
            unit.reshard()

    def _state(self, with_optimizer: bool) -> dict[str, Tensor]:
        """Returns the tensors of a checkpoint. Under LoRA the base weights are left out, since they never change."""
        self.rank.acquire_device(self)  # Moments that are made here must be offloaded like any others.
        weights = self.trained if self.spec.config.uses_lora else self.weights
        state = {dcp.WEIGHTS + name: weight.detach() for name, weight in weights.items()}
        if with_optimizer and self.optimizer:
            state |= {dcp.OPTIMIZER + name: tensor for name, tensor in self.optimizer.state().items()}
            state[dcp.LOSS_SCALE] = self.loss_scale.state
        return state
