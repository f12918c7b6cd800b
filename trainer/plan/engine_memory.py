"""Estimates the engine's memory on a device, while it generates and while another role works. Sizes are in bytes."""

import math
from dataclasses import replace

from conf.schema import Config
from trainer.layout.engine import sleep_level
from trainer.plan.activations import Lengths
from trainer.plan.episode_memory import GroupCounts
from trainer.plan.footprints import Footprint, MemoryUse
from trainer.plan.models import ModelSize
from workers.device import dtype_named
from workers.rollout.capabilities import EXTERNAL_ENGINES
from workers.rollout.native.kv_cache import GROWTH, PAGE_SIZE, pages_for
from workers.rollout.native.model import joins_weights, prepacks
from workers.rollout.native.recurrent_cache import max_rows
from workers.specs.model import ModelSpec

_COPIES_OF_LOGITS = 8  # In fp32. A sort for top-p has its int64 indices among them.


def kv_bytes_per_token(config: Config, spec: ModelSpec, model: ModelSize) -> float:
    """Returns the KV cache's size per token on one rank. With more ranks than KV heads, each rank has one head."""
    rollout = config.actor_rollout_ref.rollout
    heads = model.decoder.kv_heads / (1 if rollout.name == "native" else rollout.tensor_model_parallel_size)
    layers = len(model.decoder.attention_layers)
    return 2 * layers * max(heads, 1) * model.decoder.head_dim * spec.device.compute_dtype.itemsize


def state_bytes_per_sequence(config: Config, spec: ModelSpec, model: ModelSize) -> float:
    """Returns the size of a sequence's recurrent states on one rank, which is 0 for a model without delta nets."""
    rollout, net = config.actor_rollout_ref.rollout, model.decoder.delta_net
    ranks = 1 if rollout.name == "native" else rollout.tensor_model_parallel_size
    return net.state_bytes(spec.device.compute_dtype.itemsize) / ranks if net else 0


def memory_fraction_limit(config: Config) -> tuple[str, float]:
    """Returns the config key that limits the engine's fraction of a device's memory, and its value.

    The engine's own argument in `engine_kwargs` overrides `gpu_memory_utilization`.
    """
    rollout, prefix = config.actor_rollout_ref.rollout, "actor_rollout_ref.rollout"
    if capabilities := EXTERNAL_ENGINES.get(rollout.name):
        value = getattr(rollout.engine_kwargs, capabilities.name).get(capabilities.memory_fraction_option)
        if isinstance(value, int | float):
            return f"{prefix}.engine_kwargs.{capabilities.name}.{capabilities.memory_fraction_option}", value
    return f"{prefix}.gpu_memory_utilization", rollout.gpu_memory_utilization


def extra_memory_fraction(config: Config) -> float:
    """Returns the fraction of a device's memory that the engine takes beyond its configured fraction."""
    capabilities = EXTERNAL_ENGINES.get(config.actor_rollout_ref.rollout.name)
    return capabilities.extra_memory_fraction if capabilities and config.trainer.device != "cpu" else 0


def engine_footprint(
    config: Config,
    spec: ModelSpec,
    model: ModelSize,
    ranks: int,
    lengths: Lengths,
    fraction: float,
    device_bytes: float,
) -> Footprint:
    """Estimates the engine's memory. `spec` is the actor's, and `fraction` is the engine's part of a device."""
    budget = fraction * device_bytes
    rollout, itemsize = config.actor_rollout_ref.rollout, spec.device.compute_dtype.itemsize
    is_native = rollout.name == "native"
    size = 1 if is_native else rollout.tensor_model_parallel_size
    experts = model.layers * model.layer_experts.total
    weights = ((model.whole.total - experts) / size + experts / rollout.replica_size) * itemsize
    if is_native or config.trainer.device == "cpu":
        groups = math.ceil(GroupCounts.from_config(config).generating * size / ranks)
        prompt, response = (pages_for(math.ceil(length)) * PAGE_SIZE for length in (lengths.prompt, lengths.response))
        # A prompt stays until its last response ends, so at worst each running response has a prompt of its own.
        rows = min(groups * rollout.n, rollout.max_num_seqs)
        # An episode that waits for its environment is paused, and keeps its pages.
        pauses = is_native and rollout.multi_turn.is_on
        cached, copies = groups * rollout.n if pauses else rows, 1
        if is_native and (net := model.decoder.delta_net):
            copies += pauses  # As many may be paused as run, each with a copy of its states.
            rows = max_rows(net, (budget - weights) / copies, itemsize, rollout.n, rows)
            cached = min(cached, copies * rows)
        per_token = kv_bytes_per_token(config, spec, model)
        states = copies * rows * state_bytes_per_sequence(config, spec, model)
        cache = (GROWTH if is_native else 1) * (min(groups, cached) * prompt + cached * response) * per_token
        if is_native and config.trainer.device != "cpu":  # One group runs whatever the budget.
            cache = min(cache, max((prompt + rollout.n * response) * per_token, budget - weights - states))
        cache += states
    else:
        cache = max(0.0, budget - weights)
    if is_native and not config.data.output_path and _shares_the_actors_weights(config, spec, ranks):
        weights = 0
    working = MemoryUse(
        activations=extra_memory_fraction(config) * device_bytes, engine_weights=weights, kv_cache=cache
    )
    if is_native:
        in_layers = model.layers * model.layer_split.total if model.family.fuses_layers else 0
        packed = itemsize * (in_layers + model.embedding.total) if prepacks(spec) else 0
        graphs = 0 if rollout.enforce_eager or config.trainer.device != "cuda" else _graph_bytes(config, model)
        idle = MemoryUse(activations=graphs, engine_weights=weights) if rollout.native_keeps_weights else MemoryUse()
        return Footprint(replace(working, activations=graphs, engine_weights=weights + packed), idle, 0)
    level = sleep_level(config)
    return Footprint(working, MemoryUse() if level else working, weights if level == 1 else 0)


def _graph_bytes(config: Config, model: ModelSize) -> int:
    """Returns the size of the pool that the native engine's CUDA graphs share. It is mostly the sampler's."""
    return _COPIES_OF_LOGITS * 4 * config.actor_rollout_ref.rollout.max_num_seqs * model.decoder.vocab_size


def _shares_the_actors_weights(config: Config, spec: ModelSpec, ranks: int) -> bool:
    """Returns whether the native engine needs no copy of the weights.

    That is so if a colocated actor keeps them unsharded, on the device and in the compute dtype.
    """
    stays = not (joins_weights(spec) or spec.megatron or spec.fsdp.param_offload or spec.fsdp.offload_policy)
    is_same_type = spec.config.uses_lora or dtype_named(spec.fsdp.model_dtype) == spec.device.compute_dtype
    return config.actor_rollout_ref.hybrid_engine and spec.shard_size(ranks) == 1 and stays and is_same_type
