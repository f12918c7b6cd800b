"""Checks the divisibility rules of FSDP2, Ulysses, Megatron and the engines."""

import math
from collections.abc import Iterator

from conf.distillation_schema import TEACHER
from conf.errors import ConfigError
from conf.schema import Config
from trainer.layout.placement import POOL_KEYS
from trainer.layout.specs import FSDP_KEYS, ROLE_KEYS, SIZE_KEYS, sections
from trainer.plan.models import ModelSize, teachers_among
from trainer.plan.results import CheckResult, CheckStatus
from workers.cluster.group import PoolShape
from workers.rollout.capabilities import EXTERNAL_ENGINES
from workers.specs.megatron import FIRST, LAST, MegatronSpec, stage_lengths
from workers.specs.model import ModelSpec

ENGINE_SIZE = "actor_rollout_ref.rollout.tensor_model_parallel_size"
_ENGINE_EXPERTS = "actor_rollout_ref.rollout.expert_parallel_size"
_ENGINE_GROUPS = "actor_rollout_ref.rollout.data_parallel_size"


def rules(
    config: Config, specs: dict[str, ModelSpec], pools: dict[str, PoolShape], models: dict[str, ModelSize]
) -> list[CheckResult]:
    """Returns the result of every rule, whether it holds or not.

    A role that follows the actor's settings repeats the actor's rules, which are listed only once.
    """
    results = list(_process_rules(config, specs, pools))
    for role, spec in specs.items():
        if role == "ref" and config.reference_is_actor:
            continue
        pool = role if role in pools else "actor"
        if spec.megatron:
            results += _megatron_rules(config, role, spec.megatron, models[role], pool, pools[pool].ranks)
        else:
            for model in teachers_among(models) if role == TEACHER else [models[role]]:
                results += _fsdp_rules(config, role, spec, model, pool, pools[pool].ranks)
    if config.actor_rollout_ref.rollout.name != "native":
        pool = "rollout" if "rollout" in pools else "actor"
        results += _engine_rules(config, models["actor"], pool, pools[pool])
    return list({result.text: result for result in results}.values())


def rank_keys(pool: str) -> tuple[str, ...]:
    """Returns the config keys that set a pool's number of ranks."""
    return f"{POOL_KEYS[pool]}.nnodes", f"{POOL_KEYS[pool]}.n_gpus_per_node"


def megatron_keys(config: Config, role: str) -> dict[str, str]:
    """Returns the config key that decides each parallel size: the role's own if that is set, else the actor's."""
    megatron = sections(config)[role].megatron
    return {
        size: f"{ROLE_KEYS[role if getattr(megatron, key) else 'actor']}.megatron.{key}"
        for size, key in SIZE_KEYS.items()
    }


def divides(sizes: dict[str, int], number: int, what: str, *others: str, or_multiple: bool = False) -> CheckResult:
    """Checks that the product of `sizes`, which are given by config key, divides `number`.

    `others` are the config keys that change `number`. With `or_multiple`, the product may also be a multiple of it.
    """
    product = math.prod(sizes.values())
    holds = number % product == 0 or (or_multiple and product % number == 0)
    sections = {key.rpartition(".")[0] for key in sizes}
    names = " x ".join(key.rpartition(".")[2] for key in sizes)
    subject = f"{sections.pop()}.{names}" if len(sections) == 1 else " x ".join(sizes)
    factors = f"{' x '.join(map(str, sizes.values()))} = " if len(sizes) > 1 else ""
    verbs = ("neither divides nor is a multiple of", "divides or is a multiple of")
    verb = (verbs if or_multiple else ("does not divide", "divides"))[holds]
    text = f"{subject} is {factors}{product}, which {verb} the {what}, {number}."
    return CheckResult(CheckStatus.HOLDS if holds else CheckStatus.REFUSES, text, (*sizes, *others))


def _process_rules(config: Config, specs: dict[str, ModelSpec], pools: dict[str, PoolShape]) -> Iterator[CheckResult]:
    """Checks that the executor can run all ranks, and that colocated roles have the same Megatron sizes."""
    if config.trainer.executor == "inline" and (ranks := sum(pool.ranks for pool in pools.values())) > 1:
        text = f"trainer.executor=inline has one rank, and the job needs {ranks}. Set trainer.executor=ray."
        yield CheckResult(CheckStatus.REFUSES, text, ("trainer.executor",))
    separate_pools = pools.keys() - {"actor"}
    colocated = {
        role: spec.megatron.sizes for role, spec in specs.items() if spec.megatron and role not in separate_pools
    }
    if len(set(colocated.values())) > 1:
        yield CheckResult(
            CheckStatus.REFUSES,
            f"Roles in the same processes share Megatron's groups, and the {' and the '.join(colocated)} differ in "
            "their sizes. Make them the same, or give one a pool of its own with its `nnodes`.",
            tuple(key for role in colocated for key in megatron_keys(config, role).values()),
        )


def _fsdp_rules(
    config: Config, role: str, spec: ModelSpec, model: ModelSize, pool: str, ranks: int
) -> Iterator[CheckResult]:
    """Checks FSDP2's and Ulysses' sizes. Each rank runs the tower on whole images, so its heads set no rule."""
    what, key = f"{pool}'s ranks", FSDP_KEYS[role]
    if role == "actor" or spec.fsdp.fsdp_size > 0:
        yield divides({f"{key}.fsdp_size": spec.shard_size(ranks)}, ranks, what, *rank_keys(pool))
    deciding = key if spec.fsdp.ulysses_sequence_parallel_size else FSDP_KEYS["actor"]
    sequence = {f"{deciding}.ulysses_sequence_parallel_size": spec.sequence_size}
    yield divides(sequence, ranks, what, *rank_keys(pool))
    yield divides(sequence, model.decoder.heads, "attention heads")
    if net := model.decoder.delta_net:
        yield divides(sequence, net.value_heads, "delta nets' value heads")


def _megatron_rules(
    config: Config, role: str, spec: MegatronSpec, model: ModelSize, pool: str, ranks: int
) -> Iterator[CheckResult]:
    """Checks Megatron's sizes.

    Dense layers and experts are laid out over the same ranks independently. The tower is never split.
    """
    keys, decoder = megatron_keys(config, role), model.decoder

    def sizes(*names: str) -> dict[str, int]:
        return {keys[name]: getattr(spec.sizes, name) for name in names}

    yield divides(sizes("tensor", "pipeline", "context"), ranks, f"{pool}'s ranks", *rank_keys(pool))
    yield divides(sizes("expert_tensor", "expert", "pipeline"), ranks, f"{pool}'s ranks", *rank_keys(pool))
    yield divides(sizes("tensor", "context"), decoder.heads, "attention heads")
    yield divides(sizes("tensor"), decoder.kv_heads, "key heads", or_multiple=True)
    yield divides(sizes("tensor"), decoder.vocab_size, "tokens of the vocabulary")
    if net := decoder.delta_net:
        yield divides(sizes("tensor"), net.key_heads, "delta nets' key heads")
        yield divides(sizes("tensor", "context"), net.value_heads, "delta nets' value heads")
    if model.experts and model.experts.shared_size:
        yield divides(sizes("tensor"), model.experts.shared_size, "shared expert's width")
    if model.has_dense_layers:
        yield divides(sizes("tensor"), decoder.intermediate_size, "MLP width")
    if model.experts:
        yield divides(sizes("expert"), model.experts.count, "experts")
        yield divides(sizes("expert_tensor"), model.experts.intermediate_size, "expert width")
    elif spec.sizes.expert > 1:
        problem = f"{keys['expert']} is {spec.sizes.expert}, and {model.pretrained.path} has no experts."
        yield CheckResult(CheckStatus.REFUSES, problem, (keys["expert"],))
    try:
        lengths = stage_lengths(model.layers, spec.sizes.pipeline, model.vision.deepstack_features, spec.overrides)
        yield CheckResult(
            CheckStatus.HOLDS, f"The {model.layers} layers make stages of {', '.join(map(str, lengths))}."
        )
    except ConfigError as error:
        override_keys = (f"{ROLE_KEYS['actor']}.megatron.override_transformer_config.{name}" for name in (FIRST, LAST))
        yield CheckResult(CheckStatus.REFUSES, f"{keys['pipeline']}: {error}", (keys["pipeline"], *override_keys))


def _engine_rules(config: Config, model: ModelSize, pool: str, shape: PoolShape) -> Iterator[CheckResult]:
    """Checks the parallel sizes of vLLM or SGLang."""
    rollout, decoder, vision = config.actor_rollout_ref.rollout, model.decoder, model.vision
    size, capabilities = {ENGINE_SIZE: rollout.tensor_model_parallel_size}, EXTERNAL_ENGINES[rollout.name]
    yield divides(size, shape.ranks, "engine's ranks", *rank_keys(pool))
    yield divides(size, shape.per_node, "ranks of a node", rank_keys(pool)[1], or_multiple=True)
    yield divides(size, decoder.heads, "attention heads")
    yield divides(size, decoder.kv_heads, "key heads", or_multiple=True)
    if net := decoder.delta_net:  # The value heads are a multiple of these. Neither engine repeats a head.
        yield divides(size, net.key_heads, "delta nets' key heads")
    if rollout.expert_parallel_size > 1:
        yield from _engine_expert_rules(config, model, pool, shape)
    if model.experts:
        if rollout.expert_parallel_size == 1:
            yield divides(size, model.experts.intermediate_size, "expert width")
        if model.experts.shared_size:
            yield divides(size, model.experts.shared_size, "shared expert's width")
    if model.has_dense_layers:
        yield divides(size, decoder.intermediate_size, "MLP width")
    option, unsplit = capabilities.whole_tower_option
    if model.family.reads_images and getattr(rollout.engine_kwargs, capabilities.name).get(option) != unsplit:
        key = f"actor_rollout_ref.rollout.engine_kwargs.{capabilities.name}.{option}"
        quirks = model.family.engine_quirks(rollout.name)
        step = quirks.tower_width_multiple if quirks else 1
        yield divides(size, vision.heads, "vision heads", key)
        yield divides(size, math.ceil(vision.intermediate_size / step) * step, "vision MLP width", key)


def _engine_expert_rules(config: Config, model: ModelSize, pool: str, shape: PoolShape) -> Iterator[CheckResult]:
    """Checks an engine that spreads whole experts over a replica's ranks."""
    rollout = config.actor_rollout_ref.rollout
    tensor, ranks = rollout.tensor_model_parallel_size, rollout.expert_parallel_size
    size, keys = {_ENGINE_EXPERTS: ranks}, (_ENGINE_EXPERTS, ENGINE_SIZE)
    if not model.experts:
        problem = f"{_ENGINE_EXPERTS} is {ranks}, and {model.pretrained.path} has no experts."
        yield CheckResult(CheckStatus.REFUSES, problem, (_ENGINE_EXPERTS,))
        return
    yield divides(size, model.experts.count, "experts")
    yield divides(size, shape.ranks, "engine's ranks", *rank_keys(pool))
    yield divides(size, shape.per_node, "ranks of a node", rank_keys(pool)[1], or_multiple=True)
    yield divides({ENGINE_SIZE: tensor}, ranks, "engine's expert-parallel size", _ENGINE_EXPERTS)
    if rollout.data_parallel_size and rollout.data_parallel_size * tensor != ranks:
        problem = f"{_ENGINE_EXPERTS} is {ranks}, and must be the tensor-parallel size times {_ENGINE_GROUPS}."
        yield CheckResult(CheckStatus.REFUSES, problem, (*keys, _ENGINE_GROUPS))
    if ranks > tensor and (rollout.name == "sglang" or config.replay_mode == "R3"):
        cause = "With SGLang" if rollout.name == "sglang" else "Under R3"
        problem = f"{cause}, {_ENGINE_EXPERTS} must be 1 or the tensor-parallel size, {tensor}, and it is {ranks}."
        yield CheckResult(CheckStatus.REFUSES, problem, keys)
