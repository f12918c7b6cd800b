"""What each model role holds on its fullest device, while it works and while another role does. All sizes are bytes."""

import math
from dataclasses import dataclass
from typing import Any

from conf.errors import ConfigError
from conf.schema import Config
from trainer.layout.specs import micro_batch_limits, sections
from trainer.plan.activations import Activations, Lengths, PackedShape, activations
from trainer.plan.fsdp_peaks import scoring_peak, update_peak
from trainer.plan.models import Count, ModelSize
from workers.device import dtype_named
from workers.specs.megatron import stage_lengths
from workers.specs.model import ModelSpec


@dataclass(frozen=True)
class Use:
    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0  # With the layers that FSDP has gathered.
    engine_weights: float = 0
    kv_cache: float = 0

    def __add__(self, other: "Use") -> "Use":
        return Use(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def state(self) -> float:
        """What no batch size or length can shrink."""
        return self.weights + self.gradients + self.optimizer + self.engine_weights

    @property
    def total(self) -> float:
        return self.state + self.activations + self.kv_cache


@dataclass(frozen=True)
class Footprint:
    working: Use
    resting: Use
    host: float


def model_footprint(
    config: Config, role: str, spec: ModelSpec, model: ModelSize, ranks: int, lengths: Lengths
) -> Footprint:
    section, actor = sections(config)[role], config.actor_rollout_ref.actor
    trains = role != "ref"
    prompts = config.data.train_batch_size
    if trains:
        prompts = min(prompts, section.ppo_mini_batch_size or actor.ppo_mini_batch_size)
    groups = math.ceil(prompts / max(1, ranks // spec.ranks_per_micro_batch // spec.stages))
    row = PackedShape.largest(
        spec, micro_batch_limits(config)[role], lengths, groups, config.actor_rollout_ref.rollout.n
    )
    if not spec.megatron:
        footprint = _fsdp(spec, model, ranks, activations(model, spec, row, trains, model.layers))
        if config.trainer.val_only:  # Moments come with the first update.
            return Footprint(Use(footprint.working.weights), Use(footprint.resting.weights), footprint.host)
        return footprint
    optimizer = section.optim.override_optimizer_config if trains else {}
    stages = _stages(spec, model)
    # The fullest is an end, or the first of the longest.
    footprints = [
        _megatron(spec, model, ranks, stage, optimizer, activations(model, spec, row, trains, stages[stage], stage))
        for stage in {0, stages.index(max(stages)), len(stages) - 1}
    ]
    return max(footprints, key=lambda footprint: footprint.working.total)


def _fsdp(spec: ModelSpec, model: ModelSize, ranks: int, held: Activations) -> Footprint:
    fsdp, shards = spec.fsdp, spec.shard_size(ranks)
    computed, stored = spec.device.compute_dtype.itemsize, dtype_named(fsdp.model_dtype).itemsize
    trained, unsharded = model.whole.trained * stored / shards, model.cached.total * computed
    sharded = trained + (model.whole.frozen * computed - unsharded) / shards
    is_wrapped = bool(ranks > 1 or (trained and stored != computed) or fsdp.offload_policy)
    active = (update_peak if trained else scoring_peak)(spec, model, ranks, held, is_wrapped)
    if fsdp.offload_policy:
        return Footprint(Use(unsharded, activations=active), Use(unsharded), sharded + 3 * trained)
    working = Use(sharded + unsharded, trained, 2 * trained, active)
    resting = Use(0 if fsdp.param_offload else working.weights, 0, 0 if fsdp.optimizer_offload else working.optimizer)
    return Footprint(working, resting, working.weights + working.optimizer - resting.total)


def _stages(spec: ModelSpec, model: ModelSize) -> list[int]:
    assert spec.megatron
    try:
        return stage_lengths(model.layers, spec.stages, model.vision.deepstack_features, spec.megatron.overrides)
    except ConfigError:  # The rules report it.
        return [math.ceil(model.layers / spec.stages)] * spec.stages


def stage_parameters(spec: ModelSpec, model: ModelSize, stage: int) -> tuple[Count, Count]:
    """On one rank of a Megatron stage: the dense ones, and the experts'."""
    assert spec.megatron
    sizes, layers = spec.megatron.sizes, _stages(spec, model)[stage]
    dense = (model.layer_split * (1 / sizes.tensor) + model.layer_whole) * layers
    if stage == 0:
        dense += model.tower + model.embedding * (1 / sizes.tensor)
    if stage == spec.stages - 1:
        needs_tied_copy = stage > 0 and not model.head.total and not model.is_critic
        dense += model.end + (model.embedding if needs_tied_copy else model.head) * (1 / sizes.tensor)
    return dense, model.layer_experts * (layers / sizes.expert / sizes.expert_tensor)


def _megatron(
    spec: ModelSpec, model: ModelSize, ranks: int, stage: int, optimizer: dict[str, Any], active: Activations
) -> Footprint:
    assert spec.megatron
    own, sizes, computed = spec.megatron.config, spec.megatron.sizes, spec.device.compute_dtype.itemsize
    dense, experts = stage_parameters(spec, model, stage)
    held, per_stage = dense + experts, ranks / sizes.pipeline
    # The ranks that hold the same weight divide its masters and moments.
    stepped = dense.trained / max(1, per_stage / sizes.tensor)
    stepped += experts.trained / max(1, per_stage / sizes.expert / sizes.expert_tensor)
    masters, moments = (0 if computed == 4 else 4 * stepped), 8 * stepped
    offloaded = optimizer.get("optimizer_offload_fraction", 1) if optimizer.get("optimizer_cpu_offload") else 0
    kept_masters = masters * (1 - offloaded) if optimizer.get("use_precision_aware_optimizer") else masters
    summed = 4 if own.override_ddp_config.get("grad_reduce_in_fp32", True) else computed
    working = Use(held.total * computed, held.trained * summed, kept_masters + moments * (1 - offloaded), active.peak)
    resting = Use(
        0 if own.param_offload else working.weights,
        0 if own.grad_offload else working.gradients,
        0 if own.optimizer_offload else working.optimizer,
    )
    parked = working.weights - resting.weights + working.optimizer - resting.optimizer
    return Footprint(working, resting, parked + 16 * stepped * offloaded)  # Master, gradient and two moments.
