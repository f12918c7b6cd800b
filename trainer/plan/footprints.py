"""Estimates each model role's memory on its fullest device, while it works and while it is idle. Sizes are in bytes."""

import math
from dataclasses import dataclass
from typing import Any

from conf.errors import ConfigError
from conf.schema import Config
from trainer.layout.specs import micro_batch_limits, sections
from trainer.plan.activations import Activations, Lengths, PackedShape, activations
from trainer.plan.fsdp_peaks import forward_peak, update_peak
from trainer.plan.models import ModelSize, ParameterCount
from workers.device import dtype_named
from workers.specs.megatron import stage_lengths
from workers.specs.model import ModelSpec


@dataclass(frozen=True)
class MemoryUse:
    """The bytes in use on one device, by purpose."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0  # This includes the layers that FSDP has gathered.
    engine_weights: float = 0
    kv_cache: float = 0

    def __add__(self, other: "MemoryUse") -> "MemoryUse":
        return MemoryUse(*(left + right for left, right in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def state(self) -> float:
        """The memory that no smaller batch or length can reduce."""
        return self.weights + self.gradients + self.optimizer + self.engine_weights

    @property
    def total(self) -> float:
        return self.state + self.activations + self.kv_cache


@dataclass(frozen=True)
class Footprint:
    """A role's device memory while it works and while another role does, and its host memory per rank."""

    working: MemoryUse
    idle: MemoryUse
    host: float


def model_footprint(
    config: Config, role: str, spec: ModelSpec, model: ModelSize, ranks: int, lengths: Lengths
) -> Footprint:
    """Estimates the footprint of a role whose model is sharded, in a pool of `ranks` ranks."""
    section, actor, limits = sections(config)[role], config.actor_rollout_ref.actor, micro_batch_limits(config)
    passes = [role, *(["old", *["ref"] * config.reference_is_actor] if role == "actor" else [])]
    # The lengths of a group, and its number of responses: as generated, and as the rows have them.
    shapes = [] if config.algorithm.sft.enable else [(lengths, config.actor_rollout_ref.rollout.n)]
    shapes += [(own, 1) for own in lengths.splits() if config.reads_replies]
    footprints = []
    for name in passes:
        trains, prompts = name in ("actor", "critic"), config.data.train_batch_size
        if trains:
            prompts = min(prompts, section.ppo_mini_batch_size or actor.ppo_mini_batch_size)
        groups = math.ceil(prompts / max(1, ranks // spec.ranks_per_micro_batch // spec.stages))
        for own, responses in shapes:
            for packed in PackedShape.extremes(spec, limits[name], own, groups, responses):
                footprints.append(_pass_footprint(config, role, spec, model, ranks, packed, trains))
    return max(footprints, key=lambda footprint: footprint.working.total)


def _pass_footprint(
    config: Config, role: str, spec: ModelSpec, model: ModelSize, ranks: int, packed: PackedShape, trains: bool
) -> Footprint:
    """Estimates a role's footprint in one kind of pass: an update if `trains`, and otherwise a forward pass."""
    if not spec.megatron:
        footprint = _fsdp_footprint(spec, model, ranks, activations(model, spec, packed, trains, model.layers), trains)
        if config.trainer.val_only:  # Gradients and AdamW's moments exist only after the first update.
            return Footprint(MemoryUse(footprint.working.weights), MemoryUse(footprint.idle.weights), footprint.host)
        return footprint
    optimizer = sections(config)[role].optim.override_optimizer_config if role in ("actor", "critic") else {}
    stages = _stage_lengths(spec, model)
    # The fullest stage is the first, the last, or the first of those with the most layers.
    footprints = [
        _megatron_footprint(
            spec, model, ranks, stage, optimizer, activations(model, spec, packed, trains, stages[stage], stage)
        )
        for stage in {0, stages.index(max(stages)), len(stages) - 1}
    ]
    return max(footprints, key=lambda footprint: footprint.working.total)


def _fsdp_footprint(spec: ModelSpec, model: ModelSize, ranks: int, micro_batch: Activations, trains: bool) -> Footprint:
    fsdp, shards = spec.fsdp, spec.shard_size(ranks)
    computed, stored = spec.device.compute_dtype.itemsize, dtype_named(fsdp.model_dtype).itemsize
    trained, unsharded = model.whole.trained * stored / shards, model.cached.total * computed
    sharded = trained + (model.whole.frozen * computed - unsharded) / shards
    is_wrapped = spec.uses_fsdp(ranks, trains=bool(trained))
    active = (update_peak if trains else forward_peak)(spec, model, ranks, micro_batch, is_wrapped)
    if not is_wrapped and stored != computed:  # The weights that train have copies in the compute dtype.
        active += model.whole.trained * (computed + (4 - stored) * trains)
    if fsdp.offload_policy:
        return Footprint(MemoryUse(unsharded, activations=active), MemoryUse(unsharded), sharded + 3 * trained)
    working = MemoryUse(sharded + unsharded, trained * trains, 2 * trained, active)
    idle = MemoryUse(
        0 if fsdp.param_offload else working.weights, 0, 0 if fsdp.optimizer_offload else working.optimizer
    )
    return Footprint(working, idle, working.weights + working.optimizer - idle.total)


def _stage_lengths(spec: ModelSpec, model: ModelSize) -> list[int]:
    assert spec.megatron
    try:
        return stage_lengths(model.layers, spec.stages, model.vision.deepstack_features, spec.megatron.overrides)
    except ConfigError:  # The layout rules report this error.
        return [math.ceil(model.layers / spec.stages)] * spec.stages


def stage_parameters(spec: ModelSpec, model: ModelSize, stage: int) -> tuple[ParameterCount, ParameterCount]:
    """Returns the dense parameters and the experts' parameters on one rank of a Megatron stage."""
    assert spec.megatron
    sizes, layers = spec.megatron.sizes, _stage_lengths(spec, model)[stage]
    dense = (model.layer_split * (1 / sizes.tensor) + model.layer_whole) * layers
    if stage == 0:
        dense += model.tower + model.embedding * (1 / sizes.tensor)
    if stage == spec.stages - 1:
        needs_tied_copy = stage > 0 and not model.head.total and not model.is_critic
        dense += model.end + (model.embedding if needs_tied_copy else model.head) * (1 / sizes.tensor)
    return dense, model.layer_experts * (layers / sizes.expert / sizes.expert_tensor)


def _megatron_footprint(
    spec: ModelSpec, model: ModelSize, ranks: int, stage: int, optimizer: dict[str, Any], active: Activations
) -> Footprint:
    assert spec.megatron
    config, sizes, computed = spec.megatron.config, spec.megatron.sizes, spec.device.compute_dtype.itemsize
    dense, experts = stage_parameters(spec, model, stage)
    parameters, per_stage = dense + experts, ranks / sizes.pipeline
    # The ranks that hold the same weight divide its masters and moments.
    stepped = dense.trained / max(1, per_stage / sizes.tensor)
    stepped += experts.trained / max(1, per_stage / sizes.expert / sizes.expert_tensor)
    masters, moments = (0 if computed == 4 else 4 * stepped), 8 * stepped
    offloaded = optimizer.get("optimizer_offload_fraction", 1) if optimizer.get("optimizer_cpu_offload") else 0
    kept_masters = masters * (1 - offloaded) if optimizer.get("use_precision_aware_optimizer") else masters
    summed = 4 if config.override_ddp_config.get("grad_reduce_in_fp32", True) else computed
    working = MemoryUse(
        parameters.total * computed, parameters.trained * summed, kept_masters + moments * (1 - offloaded), active.peak
    )
    idle = MemoryUse(
        0 if config.param_offload else working.weights,
        0 if config.grad_offload else working.gradients,
        0 if config.optimizer_offload else working.optimizer,
    )
    offloaded_bytes = working.weights - idle.weights + working.optimizer - idle.optimizer
    return Footprint(working, idle, offloaded_bytes + 16 * stepped * offloaded)  # Master, gradient and two moments.
