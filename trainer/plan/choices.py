"""Chooses the settings that trade memory for speed, where the user has left them null.

Each starts at the value that takes the least memory. Then each `Upgrade` in turn gets its best value that fits.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from conf.distillation_schema import TEACHER
from conf.frozen import with_values
from conf.reward_model_schema import REWARD_MODEL
from conf.schema import Config
from trainer.layout.placement import pool_shapes
from trainer.layout.specs import FSDP_KEYS, TOKEN_KEYS, USUAL_TOKENS, micro_batch_limits, model_specs, plans_memory
from trainer.plan.memory import TIGHT, Memory
from trainer.plan.models import ModelSize
from workers.specs.model import ModelSpec

Choices = dict[str, Any]  # Values by their dotted config keys.
# Estimates a config's memory. If the flag is set, responses may have any length up to their limit.
Estimator = Callable[[Config, bool], Memory]

_LARGE_TOKENS = (32768, 24576, 16384, 12288)
# The factor by which activations may exceed their estimate. That of FSDP2 is tested to a tenth; Megatron's is not.
_FSDP_MARGIN, _MEGATRON_MARGIN = 1.1, 2.0
_SMALL_MODEL = 5e9  # Parameters. Below this, the engine's weights cost little to keep, and a step is short.
_LAYER_KEYS = {
    "actor": "actor_rollout_ref.model.gradient_checkpointing_layers",
    "critic": "critic.model.gradient_checkpointing_layers",
}


@dataclass(frozen=True)
class Upgrade:
    """A key that the plan may set, so that the job runs faster and takes more memory."""

    key: str
    leanest: Any  # The value that it has if no other fits.
    values: Sequence[Any]  # The fastest comes first. Each takes less memory than the one before.
    needs_margin: bool = True  # If not, a value fits as long as the memory checks find nothing new.


def choose(config: Config, models: dict[str, ModelSize], estimate: Estimator) -> Choices:
    """Returns a value for each key that is left to the plan."""
    upgrades = list(_upgrades(config, models)) if plans_memory(config) else []
    choices = {upgrade.key: upgrade.leanest for upgrade in upgrades}
    for upgrade in upgrades:
        choices |= _best_that_fits(with_values(config, choices), upgrade, estimate)
    return choices


def as_overrides(choices: Choices) -> list[str]:
    """Returns the choices as they would be typed."""
    return [f"{key}={str(value).lower()}" for key, value in sorted(choices.items())]


def _upgrades(config: Config, models: dict[str, ModelSize]) -> Iterator[Upgrade]:
    """Yields the upgrades of all roles. Those that gain the most come first, since they get the memory first."""
    specs, pools, limits = model_specs(config), pool_shapes(config), micro_batch_limits(config)
    passes = ["actor", "old", *(role for role in specs if role != "actor")]
    passes += [REWARD_MODEL] * config.reward.scores_with_model + [TEACHER] * config.distills
    budgets = {name: limits[name].tokens for name in passes if limits[name].is_left_to_plan}
    for name, tokens in budgets.items():
        yield Upgrade(TOKEN_KEYS[name], tokens, (USUAL_TOKENS,), needs_margin=False)
    is_small = models["actor"].whole.total < _SMALL_MODEL
    if is_small:
        yield from _native_graphs(config)

    def large_budget(name: str) -> Iterator[Upgrade]:
        # In a pipeline, fewer micro-batches would leave the stages idle for longer.
        if name in budgets and specs["actor" if name == "old" else name].stages == 1:
            yield Upgrade(TOKEN_KEYS[name], budgets[name], _LARGE_TOKENS)

    for role, spec in specs.items():
        if role == "ref" and config.reference_is_actor:
            yield from large_budget(role)
            continue
        ranks, trains = pools.get(role, pools["actor"]).ranks, role != "ref" and not config.trainer.val_only
        recomputation = _recomputation(role, spec, models[role]) if trains else iter(())
        sharding = _sharding(role, spec, ranks, trains)
        if trains and models[role].experts:  # A token uses few experts, and a micro-batch moves all of them.
            order = large_budget(role), recomputation, sharding
        elif ranks == 1:  # FSDP's copies cost about as much as recomputation there, and less memory ends them.
            order = sharding, recomputation, large_budget(role)
        else:
            order = recomputation, sharding, large_budget(role)
        for upgrades in order:
            yield from upgrades
    yield from large_budget("old")
    if not is_small:
        yield from _native_graphs(config)


def _native_graphs(config: Config) -> Iterator[Upgrade]:
    rollout = config.actor_rollout_ref.rollout
    has_graphs = rollout.name == "native" and config.trainer.device == "cuda" and not rollout.enforce_eager
    if has_graphs and config.generates and rollout.keep_weights is None and rollout.free_cache_engine:
        yield Upgrade("actor_rollout_ref.rollout.keep_weights", False, (True,))


def _recomputation(role: str, spec: ModelSpec, model: ModelSize) -> Iterator[Upgrade]:
    is_null = spec.config.enable_gradient_checkpointing is None and spec.config.gradient_checkpointing_layers is None
    if is_null and not spec.overrides_recomputation:
        yield Upgrade(_LAYER_KEYS[role], model.layers, range(model.layers))


def _sharding(role: str, spec: ModelSpec, ranks: int, trains: bool) -> Iterator[Upgrade]:
    fsdp = spec.fsdp
    if spec.megatron or fsdp.offload_policy or (ranks == 1 and not trains):
        return
    if fsdp.reshard_after_forward is None:
        yield Upgrade(f"{FSDP_KEYS[role]}.reshard_after_forward", spec.reshards(ranks), (False,))
    is_null = fsdp.use_no_sync_for_gradient_accumulation is None
    if is_null and trains and spec.shard_size(ranks) > 1 and spec.reduces_in_fp32:
        yield Upgrade(f"{FSDP_KEYS[role]}.use_no_sync_for_gradient_accumulation", False, (True,))


def _best_that_fits(config: Config, upgrade: Upgrade, estimate: Estimator) -> Choices:
    """Returns the upgrade's key with its first value that fits, or nothing if none does."""
    before = estimate(config, upgrade.needs_margin)

    def fits(value: Any) -> bool:
        after = estimate(with_values(config, {upgrade.key: value}), upgrade.needs_margin)
        return _keeps_margin(before, after) if upgrade.needs_margin else set(after.checks()) <= set(before.checks())

    first = bisect.bisect_left(upgrade.values, True, key=fits)
    return {upgrade.key: upgrade.values[first]} if first < len(upgrade.values) else {}


def _keeps_margin(before: Memory, after: Memory) -> bool:
    """Returns whether the engine keeps its share, and each phase that grows has room for an error of the estimate."""
    for pool, memory in after.pools.items():
        for role, use in memory.phases.items():
            margin = _MEGATRON_MARGIN if role in after.specs and after.specs[role].megatron else _FSDP_MARGIN
            at_worst = use.total + (margin - 1) * use.activations
            if use.total > before.pools[pool].phases[role].total and at_worst > TIGHT * after.capacity.device:
                return False
    return after.engine_memory_fraction >= before.engine_memory_fraction
