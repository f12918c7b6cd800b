"""The Megatron-Core backend: tensor, sequence, context, pipeline and expert parallelism."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from conf.actor_schema import OptimConfig
from workers.batch import Output
from workers.liveness import progress
from workers.models.attention.ulysses import local_shard
from workers.models.layouts import LayoutMaker
from workers.models.loading.builder import ModelBuilder
from workers.models.packing import pack
from workers.models.routing import Routes, Routing
from workers.rank import RankContext
from workers.specs.model import ModelSpec
from workers.training.backend import LossAccumulator, Outputs, TrainingBackend
from workers.training.balance import MicroBatch, dummy_group
from workers.training.loss_scale import LossScale
from workers.training.megatron import settings
from workers.training.megatron.groups import join_groups
from workers.training.megatron.offload import Offloader
from workers.training.megatron.optimizer import Optimizer
from workers.training.megatron.stage import Stage
from workers.training.megatron.weights import Weights
from workers.training.part_rates import rate_multiples
from workers.upload import upload


class MegatronBackend(TrainingBackend[Output]):
    """Trains a model with Megatron-Core. Only the ranks of the last pipeline stage return outputs."""

    def __init__(
        self, builder: ModelBuilder, spec: ModelSpec, rank: RankContext, optim: OptimConfig | None, temperature: float
    ) -> None:
        """Builds this rank's pipeline stage and loads its weights. Without `optim` the model is frozen."""
        assert spec.megatron
        self.spec, self.rank, self.config = spec, rank, spec.megatron.config
        self.loss_scale = LossScale(spec.device.compute_dtype)
        if self.config.full_determinism:
            spec.device.make_deterministic()
        join_groups(spec, rank)
        rank.acquire_device(self)
        self.stage = Stage(builder, spec, rank.features, temperature)
        self.hf_model = self.stage.hf_model
        self.weights = Weights(self.stage, spec.device, spec.config.uses_lora)
        self.weights.locate_blocks(rank)
        self.weights.allocate()
        self.stage.mark_weights(trains=bool(optim))
        self.gradients, self.moments = Offloader(spec.device), Offloader(spec.device)
        if optim:
            self.wrapped = DistributedDataParallel(self.stage.config, settings.ddp_config(spec), self.stage)
            self.stage.config.no_sync_func = self.wrapped.no_sync  # The schedule leaves it for the last micro-batch.
            by_name, placements = rate_multiples(self.hf_model, self.stage.family, optim), self.stage.placements
            multiples = {own: by_name.get(placements[name].hf_names[0], 1) for own, name in self.weights.names.items()}
            self.optimizer = Optimizer(self.wrapped, settings.optimizer_config(spec, optim), multiples)
        self.shards = self.optimizer.shards if optim else []
        self.weights.fill(builder, self.shards)
        self._free_gradients()

    @torch.no_grad()
    def infer(self, batches: Sequence[MicroBatch], routes: list[Routes] | None = None) -> list[np.ndarray]:
        self._acquire_device()
        self.stage.eval()
        outputs = Outputs()

        def keep(batch: MicroBatch, output: Output) -> Tensor:
            outputs.add(batch, output)
            return output[0].new_zeros(())

        self._run_schedule(batches, keep, routes)
        return outputs.download(self.spec.device)

    def gather(self, names: Sequence[str]) -> dict[str, Tensor]:
        return self.weights.gather(names)

    def move_towards(self, targets: dict[str, Tensor], share: float) -> None:
        self._acquire_device()
        self.weights.move_towards(targets, share)

    def save(self, folder: Path, with_optimizer: bool) -> dict[Path, str]:
        self._acquire_device()
        self.moments.restore()
        return self.weights.save(folder, self.shards, self.loss_scale if with_optimizer else None)

    def load(self, folder: Path) -> None:
        self._acquire_device()
        self.moments.restore()
        self.weights.load(folder, self.shards, self.loss_scale if hasattr(self, "optimizer") else None)

    def release_device(self) -> None:
        """Offloads the weights and the optimizer's state to the host, if the config asks for that."""
        weights = list(self.stage.parameters())
        if self.config.optimizer_offload and self.shards:
            # In fp32 a master weight is the weight itself.
            weight_storages = {weight.untyped_storage() for weight in weights}
            state = (tensor for tensor in self.optimizer.tensors() if tensor.untyped_storage() not in weight_storages)
            self.moments.offload(tensor for tensor in state if tensor.device.type == self.spec.device.kind)
        if self.config.param_offload:
            self.weights.offloader.offload(weights)

    def _acquire_device(self) -> None:
        self.rank.acquire_device(self)
        self.weights.offloader.restore()

    def _backward(self, batches: Sequence[MicroBatch], losses: LossAccumulator) -> float:
        self._acquire_device()
        self.gradients.restore()
        self.wrapped.zero_grad_buffer()
        self.stage.train()
        # Overlapped sums start from a backward pass, so an empty mini-batch needs one too.
        self._run_schedule(batches or [MicroBatch([], [], any_rank_has_images=False)], losses.add, None)
        finalize_model_grads([self.wrapped])
        self.moments.restore()
        return self.optimizer.clip_gradients(self.loss_scale.value)

    def _finish_update(self, lr: float | None) -> None:
        if lr is not None:
            self.optimizer.step(lr)
        self.optimizer.chain.zero_grad()
        self._free_gradients()

    def _free_gradients(self) -> None:
        if self.config.grad_offload and hasattr(self, "wrapped"):
            buffers = (*self.wrapped.buffers, *self.wrapped.expert_parallel_buffers)
            self.gradients.offload((buffer.grad_data for buffer in buffers), keep=False)

    def _run_schedule(
        self,
        batches: Sequence[MicroBatch],
        loss_of: Callable[[MicroBatch, Output], Tensor],
        routes: list[Routes] | None,
    ) -> None:
        """Runs the micro-batches through Megatron's 1F1B schedule, or only forward if gradients are off."""
        family, context_ranks = self.stage.family, parallel_state.get_context_parallel_group()
        layouts = LayoutMaker.checked(family.decoder, self.spec.device, self.spec.config.allows_flash)

        def forward(remaining: Iterator[MicroBatch], stage: Stage) -> tuple[Any, Any]:
            progress.tick()
            batch = next(remaining)
            packed = pack(batch.groups or [dummy_group(family)], "cpu", layouts)
            packed = local_shard(packed, context_ranks, family, multiple=stage.tensor_ranks.size())
            packed, local = upload((packed, stage.local_inputs(packed.inputs)), self.spec.device.kind)
            routing = Routing(local.experts) if local.experts is not None or routes is not None else None
            # A bucket's overlapped sum starts when the last micro-batch has given each of its weights a gradient.
            starts_sums = stage.training and self.wrapped.ddp_config.overlap_grad_reduce and batch is batches[-1]
            output = stage(packed, local, routing, uses_every_weight=starts_sums)
            if routing and routes is not None:
                routes.append(routing.report(local.first_token))
            # The 0 is the token count that Megatron would divide by. The objective has divided already.
            return output, lambda output: (loss_of(batch, output), 0, None)

        if batches:
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=[self.stage],
                num_microbatches=len(batches),
                seq_length=1,  # Stages tell each other their sequence lengths.
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )
