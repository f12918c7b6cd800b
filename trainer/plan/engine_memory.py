"""What the engine holds on a device, while it generates and while another role works. All sizes are bytes."""

import math
from dataclasses import replace

from conf.schema import Config
from trainer.layout.engine import sleep_level
from trainer.plan.activations import Lengths
from trainer.plan.footprints import Footprint, Use
from trainer.plan.models import ModelSize
from workers.device import dtype_named
from workers.rollout.capabilities import KINDS
from workers.rollout.native.engine import MAX_COHORTS, prepacks
from workers.specs.model import ModelSpec


def kv_bytes_per_token(config: Config, spec: ModelSpec, model: ModelSize) -> float:
    """On one rank of the engine. Where there are more ranks than key heads, each has a copy of one."""
    rollout = config.actor_rollout_ref.rollout
    heads = model.decoder.kv_heads / (1 if rollout.name == "native" else rollout.tensor_model_parallel_size)
    return 2 * model.layers * max(heads, 1) * model.decoder.head_dim * spec.device.compute_dtype.itemsize


def share_limit(config: Config) -> tuple[str, float]:
    """The key that limits the engine's share of a device, and its value. The engine's own argument wins."""
    rollout, prefix = config.actor_rollout_ref.rollout, "actor_rollout_ref.rollout"
    if kind := KINDS.get(rollout.name):
        typed = getattr(rollout.engine_kwargs, kind.name).get(kind.share_option)
        if isinstance(typed, int | float):
            return f"{prefix}.engine_kwargs.{kind.name}.{kind.share_option}", typed
    return f"{prefix}.gpu_memory_utilization", rollout.gpu_memory_utilization


def beyond_share(config: Config) -> float:
    """The share of a device that the engine takes on top of its own."""
    kind = KINDS.get(config.actor_rollout_ref.rollout.name)
    return kind.beyond_share if kind and config.trainer.device != "cpu" else 0


def engine_footprint(
    config: Config, spec: ModelSpec, model: ModelSize, ranks: int, lengths: Lengths, share: float, device_bytes: float
) -> Footprint:
    """`spec` is the actor's, and `share` the engine's share of a device."""
    budget = share * device_bytes
    rollout, computed = config.actor_rollout_ref.rollout, spec.device.compute_dtype.itemsize
    is_native = rollout.name == "native"
    size = 1 if is_native else rollout.tensor_model_parallel_size
    weights = model.whole.total * computed / size
    if is_native or config.trainer.device == "cpu":
        own, at_once = math.ceil(config.data.train_batch_size * size / ranks), max(1, rollout.max_num_seqs // rollout.n)
        # A prompt stays until its last response ends, while further groups join.
        tokens = min(own, MAX_COHORTS * at_once) * lengths.prompt + min(own, at_once) * rollout.n * lengths.response
        per_token = kv_bytes_per_token(config, spec, model)
        cache = tokens * per_token
        if is_native and config.trainer.device != "cpu":  # One group runs whatever the budget.
            one_group = (lengths.prompt + rollout.n * lengths.response) * per_token
            cache = min(cache, max(one_group, budget - weights))
    else:
        cache = max(0.0, budget - weights)
    if is_native and _shares_the_actors_weights(config, spec, ranks):
        weights = 0
    working = Use(activations=beyond_share(config) * device_bytes, engine_weights=weights, kv_cache=cache)
    if is_native:
        in_layers = model.layers * model.layer_split.total if model.family.fuses_layers else 0
        packed = computed * (in_layers + model.embedding.total) if prepacks(spec) else 0
        resting = Use() if rollout.free_cache_engine else Use(engine_weights=weights)
        return Footprint(replace(working, engine_weights=weights + packed), resting, 0)
    level = sleep_level(config)
    return Footprint(working, Use() if level else working, weights if level == 1 else 0)


def _shares_the_actors_weights(config: Config, spec: ModelSpec, ranks: int) -> bool:
    """It does if the actor holds them whole, there, and in the type that it computes in."""
    stays = not (spec.megatron or spec.fsdp.param_offload or spec.fsdp.offload_policy)
    is_same_type = spec.config.uses_lora or dtype_named(spec.fsdp.model_dtype) == spec.device.compute_dtype
    return config.actor_rollout_ref.hybrid_engine and spec.shard_size(ranks) == 1 and stays and is_same_type
