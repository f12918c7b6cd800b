"""The plan's rules and memory estimate for a reward model that is given text or is served. Sizes are in bytes.

A reward model on the group path is counted like the reference.
"""

from collections.abc import Iterator
from dataclasses import replace

from conf.reward_model_schema import KEY, REWARD_MODEL, RewardModelConfig
from conf.reward_schema import RewardConfig
from conf.schema import Config
from trainer.layout.placement import pool_shapes
from trainer.layout.reward_model import RewardModel, reward_model_spec, serving_job
from trainer.layout.specs import micro_batch_limits
from trainer.plan.activations import Lengths
from trainer.plan.footprints import Footprint, MemoryUse
from trainer.plan.results import CheckResult, CheckStatus
from trainer.plan.rules import divides, rank_keys
from workers.reward.builtin import BUILT_IN
from workers.reward.registry import RewardSpec
from workers.rollout.capabilities import EXTERNAL_ENGINES

SERVER_SIZE, SERVER_FRACTION = f"{KEY}.rollout.tensor_model_parallel_size", f"{KEY}.rollout.gpu_memory_utilization"


def text_footprint(config: Config, model: RewardModel, lengths: Lengths) -> Footprint:
    """Estimates a whole copy of the model, with chats of as many tokens as the actor's longest prompt and response."""
    spec, decoder = reward_model_spec(config), model.checkpoint.model.decoder
    limit, itemsize = micro_batch_limits(config)[REWARD_MODEL], spec.device.compute_dtype.itemsize
    length = lengths.prompt + lengths.response
    tokens = limit.responses * length if limit.responses else max(limit.tokens, length)
    weights = model.checkpoint.model.body_parameters * itemsize
    # A layer's widest moment is in its MLP: the gate, the up projection and their product, beside the residual stream.
    active = tokens * itemsize * (3 * decoder.intermediate_size + 4 * decoder.hidden_size)
    offloads = spec.fsdp.param_offload or spec.fsdp.offload_policy
    return Footprint(MemoryUse(weights, activations=active), MemoryUse(0 if offloads else weights), weights * offloads)


def served_footprint(config: Config, model: RewardModel, lengths: Lengths, device_bytes: float) -> Footprint:
    """Estimates a server, which fills its fraction of an accelerator. On a CPU, it counts one request's cache."""
    job, (weights, one_request) = serving_job(config, model, lengths.prompt), _served_bytes(config, model, lengths)
    working = MemoryUse(engine_weights=weights, kv_cache=one_request)
    if config.trainer.device != "cpu":
        working = MemoryUse(
            activations=EXTERNAL_ENGINES[job.engine].extra_memory_fraction * device_bytes,
            engine_weights=weights,
            kv_cache=max(0, config.reward.reward_model.rollout.gpu_memory_utilization * device_bytes - weights),
        )
    # To the other roles, all that an awake server holds is as fixed as weights are.
    return Footprint(working, MemoryUse(0 if job.sleeps else working.total), weights * job.sleeps)


def server_rules(config: Config, model: RewardModel, lengths: Lengths, device_bytes: float) -> Iterator[CheckResult]:
    """Checks a server's tensor-parallel size, and that its fraction of a device holds its weights and one request."""
    server, decoder = config.reward.reward_model.rollout, model.checkpoint.model.decoder
    size, pools = {SERVER_SIZE: server.tensor_model_parallel_size}, pool_shapes(config)
    pool = REWARD_MODEL if REWARD_MODEL in pools else "actor"
    yield divides(size, pools[pool].per_node, "ranks of a node", rank_keys(pool)[1])
    yield divides(size, decoder.heads, "reward model's attention heads")
    yield divides(size, decoder.kv_heads, "reward model's key heads", or_multiple=True)
    needed, given = sum(_served_bytes(config, model, lengths)), server.gpu_memory_utilization * device_bytes
    if needed > given and config.trainer.device != "cpu":
        text = (
            f"The reward model's server needs {needed / 2**30:.1f} GiB for its weights and one request, but "
            f"{SERVER_FRACTION}={server.gpu_memory_utilization} gives it {given / 2**30:.1f} GiB."
        )
        yield CheckResult(CheckStatus.REFUSES, text, (SERVER_FRACTION, SERVER_SIZE), (needed - given) / device_bytes)


def state_keys(config: Config, is_working: bool) -> list[str]:
    """Returns the config keys that can reduce the memory that the model holds, while it works or while it is idle."""
    if config.reward.serves_model:
        return [SERVER_SIZE] if is_working else [f"{KEY}.rollout.free_cache_engine", SERVER_FRACTION]
    return [] if is_working else [f"{KEY}.fsdp_config.param_offload"]


def batch_keys(config: Config) -> tuple[str, ...]:
    """Returns the config keys that can reduce the activations or the KV cache of any kind of reward model."""
    if config.reward.serves_model:
        return (SERVER_FRACTION,)
    return f"{KEY}.micro_batch_size_per_gpu", f"{KEY}.forward_max_token_len_per_gpu"


def without_model(reward: RewardConfig, specs: list[RewardSpec]) -> tuple[RewardConfig, list[RewardSpec]]:
    """Returns the config and the specs of only those rewards that can run while the reward model is not started."""
    if not reward.reward_model.enable:
        return reward, specs

    def needs_model(spec: RewardSpec) -> bool:
        if reward.scores_with_model:
            return spec.label == REWARD_MODEL
        is_users = bool(spec.path) or spec.name not in BUILT_IN
        return is_users or (spec.name == "judge" and reward.judges_with_served_model)

    kept = {entry: spec for entry, spec in zip(reward.functions, specs, strict=False) if not needs_model(spec)}
    labels = [spec.label for spec in kept.values()]
    others = replace(
        reward,
        functions=list(kept),
        weights=[spec.weight for spec in kept.values()],
        routes={label: route for label, route in reward.routes.items() if label in labels},
        kwargs={label: keywords for label, keywords in reward.kwargs.items() if label in labels},
        reward_model=RewardModelConfig(),
    )
    return others, list(kept.values())


def describe(config: Config, model: RewardModel, ranks: int) -> str:
    """Says how a reward model that is given text or is served uses the ranks of its pool."""
    if model.chat:
        return f"a whole copy on each rank. It is given text and no pictures, since {model.why_text}"
    size = config.reward.reward_model.rollout.tensor_model_parallel_size
    return f"served by {config.reward_engine}, {ranks // size} x TP {size} (replicas x neighbouring ranks)"


def _served_bytes(config: Config, model: RewardModel, lengths: Lengths) -> tuple[float, float]:
    """Returns the bytes on one rank of a server's weights, and of the KV cache of its longest request."""
    described, server = model.checkpoint.model, config.reward.reward_model.rollout
    decoder, size = described.decoder, server.tensor_model_parallel_size
    itemsize = reward_model_spec(config).device.compute_dtype.itemsize
    bits = described.quantized_bits or (8 if server.quantization else 8 * itemsize)
    per_token = 2 * decoder.layers * max(decoder.kv_heads / size, 1) * decoder.head_dim * itemsize
    weights = (described.body_parameters + described.lm_head_parameters) * bits / 8 / size
    return weights, per_token * serving_job(config, model, lengths.prompt).max_model_len
