"""Estimates the memory on each pool's devices in each phase of a step, and checks it against their capacity."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from conf.distillation_schema import TEACHER
from conf.reward_model_schema import REWARD_MODEL
from conf.schema import Config
from trainer.layout.engine import sleep_level
from trainer.layout.specs import FSDP_KEYS, ROLE_KEYS
from trainer.plan.activations import Lengths
from trainer.plan.engine_memory import (
    engine_footprint,
    extra_memory_fraction,
    kv_bytes_per_token,
    memory_fraction_limit,
    state_bytes_per_sequence,
)
from trainer.plan.episode_memory import environment_bytes
from trainer.plan.footprints import Footprint, MemoryUse, model_footprint
from trainer.plan.hardware import GIB, Capacity
from trainer.plan.models import ModelSize
from trainer.plan.pixels import bytes_per_image_token, pixels_on_a_node
from trainer.plan.results import CheckResult, CheckStatus
from trainer.plan.reward_model import SERVER_FRACTION, batch_keys, state_keys
from trainer.plan.rules import ENGINE_SIZE, megatron_keys, rank_keys
from trainer.plan.teacher_memory import as_student, teachers_footprint
from workers.cluster.group import PoolShape
from workers.specs.model import ModelSpec

PHASES = {
    "rollout": "generation",
    REWARD_MODEL: "reward model",
    "ref": "reference pass",
    TEACHER: "teacher's pass",
    "critic": "critic's update",
    "actor": "actor's update",
}
# A device that is fuller than this is a tight fit, since fragmentation and the libraries' buffers need the rest. An
# engine counts its own buffers within its memory fraction.
TIGHT, _TIGHT_WITH_ENGINE = 0.9, 0.95
# A lowered memory fraction fills a device this far. The rank beside the engine has a CUDA context and NCCL buffers too.
_FILLED_BY_ENGINE = 0.93
_ENGINE_ACTIVATIONS = 0.025  # A fraction of a device, which vLLM subtracts from its own before it sizes its cache.
_ROLLOUT = "actor_rollout_ref.rollout"


@dataclass(frozen=True)
class PoolMemory:
    """The estimated memory of one pool."""

    phases: dict[str, MemoryUse]  # By the role that works.
    host: float  # Bytes of host memory on each node, including the two below.
    pixels: float
    environments: float = 0


class Memory:
    """The memory estimate of a job under one layout."""

    def __init__(
        self,
        config: Config,
        specs: dict[str, ModelSpec],
        pools: dict[str, PoolShape],
        models: dict[str, ModelSize],
        lengths: Lengths,
        capacity: Capacity,
        image_tokens: float,
        reward_model: Footprint | None = None,
    ) -> None:
        """Estimates every pool's memory.

        `image_tokens` is the mean number of image tokens in a prompt. `reward_model` is the footprint of a reward model
        that `specs` lacks, because it is served or is given text.
        """
        self.config, self.specs, self.capacity = config, specs, capacity
        self.fraction_key, self.fraction_limit = memory_fraction_limit(config)
        spec, model = specs["actor"], models["actor"]
        one_sequence = (lengths.prompt + lengths.response) * kv_bytes_per_token(config, spec, model)
        one_sequence += state_bytes_per_sequence(config, spec, model)
        self.useful_cache = one_sequence + _ENGINE_ACTIVATIONS * capacity.device
        by_pool: dict[str, dict[str, Footprint]] = {pool: {} for pool in pools}
        for role in PHASES:
            pool = role if role in pools else "actor"
            if role == REWARD_MODEL and reward_model:
                by_pool[pool][role] = reward_model
            elif role == TEACHER and role in specs:
                by_pool[pool][role] = teachers_footprint(config, specs[role], models, pools[pool], lengths)
            elif role == "actor" and config.data.output_path:  # The engine's weights come from files.
                continue
            elif role in specs and not (role == "ref" and config.reference_is_actor):
                by_pool[pool][role] = model_footprint(
                    config, role, specs[role], models[role], pools[pool].ranks, lengths
                )
        if TEACHER in specs:
            by_pool["actor"]["actor"] = as_student(by_pool["actor"]["actor"], config, specs, models, lengths)
        # The feature cache fills over the steps, and stays on the device whichever role works.
        features = spec.config.feature_cache_gb * GIB if model.cached.total else 0
        self.has_device_features = bool(features) and config.trainer.device != "cpu"
        on_device, on_host = (features, 0) if self.has_device_features else (0, features)
        resident = dict.fromkeys(pools, MemoryUse(activations=on_device))
        resident["actor"] += MemoryUse(weights=_reward_bytes(config, pools["actor"].ranks))
        if "rollout" in pools and config.actor_rollout_ref.rollout.name != "native":
            resident["rollout"] = MemoryUse()

        pool = "rollout" if "rollout" in pools else "actor"
        self.engine_memory_fraction, self.other_roles_bytes = self._fraction_beside(by_pool[pool], resident[pool])
        if config.generates:
            engine = engine_footprint(
                config, spec, model, pools[pool].ranks, lengths, self.engine_memory_fraction, capacity.device
            )
            by_pool[pool] = {"rollout": engine, **by_pool[pool]}

        self._roles = {pool: list(footprints) for pool, footprints in by_pool.items()}
        self.pools = {}
        prompt_pixels = image_tokens * bytes_per_image_token(model)
        for pool, footprints in by_pool.items():
            phases = {role: _use_while_working(role, footprints) + resident[pool] for role in footprints}
            pixels = pixels_on_a_node(config, model, pool, pools, image_tokens, lengths.tail_images)
            # Nothing spreads the environment workers, so one node may have them all.
            environments = environment_bytes(config, prompt_pixels) if pool == "actor" else 0
            host_per_rank = on_host + sum(footprint.host for footprint in footprints.values())
            host = pools[pool].per_node * host_per_rank + pixels + environments
            self.pools[pool] = PoolMemory(phases, host, pixels, environments)
        if config.trainer.val_only and config.generates and "rollout" not in pools:
            self.pools["actor"].phases.pop("actor", None)

    @property
    def lowered_fraction_message(self) -> str | None:
        """A message for the user if the engine gets less memory than the config allows, and else None."""
        if self.engine_memory_fraction == self.fraction_limit:
            return None
        when = "" if self.config.trainer.val_only else " once AdamW's state exists"
        return (
            f"The engine's share is lowered from {self.fraction_key}={self.fraction_limit} "
            f"to {self.engine_memory_fraction}, since the other roles hold {self.other_roles_bytes / GIB:.1f} "
            f"of a device's {self.capacity.device / GIB:.1f} GiB{when}."
        )

    def checks(self) -> Iterator[CheckResult]:
        """Yields a result for each phase, or node, whose memory is tight or does not fit."""
        for pool, memory in self.pools.items():
            for role, use in memory.phases.items():
                yield from self._check_phase(pool, role, use)
            if memory.host > self.capacity.host and self.config.trainer.device != "cpu":
                pixels = f", {memory.pixels / GIB:.0f} GiB of it for pixels" * bool(memory.pixels)
                pixels += f", {memory.environments / GIB:.0f} GiB for environments" * bool(memory.environments)
                text = (
                    f"The {pool}'s pool takes {memory.host / GIB:.0f} GiB of host memory on each node for offload and "
                    f"caches{pixels}. The plan expects {self.capacity.host / GIB:.0f} GiB there."
                )
                yield CheckResult(
                    CheckStatus.OVERFLOWS, text, rank_keys(pool)[:1], memory.host / self.capacity.host - 1
                )

    def _fraction_beside(self, neighbours: dict[str, Footprint], resident: MemoryUse) -> tuple[float, float]:
        """Returns the engine's memory fraction, and the bytes that the other roles hold while the engine is awake."""
        config, rollout = self.config, self.config.actor_rollout_ref.rollout
        if config.trainer.device == "cpu" or not (neighbours and config.generates):
            return self.fraction_limit, 0
        held, limit = _use_while_working("rollout", neighbours).total, _FILLED_BY_ENGINE
        if rollout.name != "native" and not sleep_level(config):
            held, limit = max(_use_while_working(role, neighbours).total for role in neighbours), TIGHT
        held += resident.total
        left = math.floor(100 * (limit - extra_memory_fraction(config) - held / self.capacity.device)) / 100
        return max(0.0, min(self.fraction_limit, left)), held

    def _check_phase(self, pool: str, role: str, use: MemoryUse) -> Iterator[CheckResult]:
        size, rollout = self.capacity.device, self.config.actor_rollout_ref.rollout
        on_cpu = self.config.trainer.device == "cpu"
        limit = f"a device has {size / GIB:.1f} GiB ({self.capacity.origin})"
        has_fraction = role == "rollout" and not on_cpu
        has_server = role == REWARD_MODEL and self.config.reward.serves_model and not on_cpu
        tight = _TIGHT_WITH_ENGINE if has_fraction or has_server else TIGHT
        if use.state > size:
            text = (
                f"In the {PHASES[role]}, weights, gradients and optimizer alone take {use.state / GIB:.1f} GiB, "
                f"and {limit}." + " Use device=gpu or device=npu, LoRA, or a smaller model." * on_cpu
            )
            yield CheckResult(CheckStatus.REFUSES, text, self._state_keys(pool, role), use.state / size - 1)
        elif has_fraction and rollout.name != "native" and use.kv_cache < self.useful_cache:
            needed, given = use.engine_weights + self.useful_cache, self.engine_memory_fraction * size
            cause, keys = (
                f"{self.fraction_key}={self.engine_memory_fraction} gives it",
                (self.fraction_key, ENGINE_SIZE),
            )
            if self.lowered_fraction_message:
                cause = f"the other roles hold {self.other_roles_bytes / GIB:.1f} GiB, which leaves it"
            text = (
                f"The engine needs {needed / GIB:.1f} GiB for its {use.engine_weights / GIB:.1f} GiB of weights and a "
                f"useful cache, but {cause} {given / GIB:.1f} GiB: {limit}."
            )
            keys_to_change = self._state_keys(pool, role) if self.lowered_fraction_message else keys
            yield CheckResult(CheckStatus.REFUSES, text, keys_to_change, (needed - given) / size)
        elif has_server and use.total > size:  # The server takes its whole fraction, so this is no mere estimate.
            text = f"The reward model's server and the idle roles take {use.total / GIB:.1f} GiB, and {limit}."
            keys_to_change = (*self._state_keys(pool, role), SERVER_FRACTION)
            yield CheckResult(CheckStatus.REFUSES, text, keys_to_change, use.total / size - 1)
        elif use.total > tight * size:
            fit = "may not fit" if use.total > size else "is a tight fit"
            text = f"The {PHASES[role]} {fit}: it may take {use.total / GIB:.1f} GiB, and {limit}."
            status = CheckStatus.OVERFLOWS if use.total > size else CheckStatus.TIGHT
            keys_to_change = (*self._state_keys(pool, role), *self._batch_keys(role))
            keys_to_change += ("actor_rollout_ref.model.feature_cache_gb",) * self.has_device_features
            yield CheckResult(status, text, keys_to_change, use.total / size - tight)

    def _state_keys(self, pool: str, working: str) -> tuple[str, ...]:
        """Returns the config keys that can reduce the weights, gradients and optimizer state in a role's phase."""
        if self.config.trainer.device == "cpu":
            return ()  # Offload and more ranks only move things about in the same memory.
        keys = list(rank_keys(pool))
        for role in self._roles[pool]:
            if role == "rollout":
                keys += [f"{_ROLLOUT}.free_cache_engine"] + [ENGINE_SIZE, f"{_ROLLOUT}.name"] * (role == working)
                continue
            if role not in self.specs:
                keys += state_keys(self.config, is_working=role == working)
                continue
            if self.specs[role].megatron:
                section, offloadable = f"{ROLE_KEYS[role]}.megatron", ["param", "grad", "optimizer"]
                keys += megatron_keys(self.config, role).values()
                keys += [f"{ROLE_KEYS[role]}.optim.override_optimizer_config.optimizer_cpu_offload"] * (role != "ref")
            else:
                section, offloadable = FSDP_KEYS[role], ["param", "optimizer"]
                keys += [f"{section}.fsdp_size", f"{section}.offload_policy"]
            if role != working:
                keys += [
                    f"{section}.{what}_offload"
                    for what in offloadable[: 1 if role in ("ref", REWARD_MODEL, TEACHER) else None]
                ]
        return tuple(dict.fromkeys(keys))

    def _batch_keys(self, role: str) -> tuple[str, ...]:
        """Returns the config keys that can reduce a role's activations or KV cache."""
        if role == "rollout":
            return (f"{_ROLLOUT}.max_num_seqs", self.fraction_key)
        if role == REWARD_MODEL:
            return batch_keys(self.config)
        prefix = f"{ROLE_KEYS[role]}.{'log_prob' if role in ('ref', TEACHER) else 'ppo'}"
        keys = (f"{prefix}_micro_batch_size_per_gpu", f"{prefix}_max_token_len_per_gpu")
        splitting = () if self.specs[role].megatron else (f"{FSDP_KEYS[role]}.ulysses_sequence_parallel_size",)
        spec, model = self.specs[role], "actor_rollout_ref.model"
        # Only what the user has set can be undone. The plan's own choices never cause a shortage.
        for_speed = {
            f"{model}.enable_gradient_checkpointing": spec.config.enable_gradient_checkpointing is False,
            f"{'critic.model' if spec.is_critic else model}.gradient_checkpointing_layers": (
                spec.config.gradient_checkpointing_layers is not None
            ),
            f"{FSDP_KEYS[role]}.reshard_after_forward": spec.fsdp.reshard_after_forward is False,
            f"{FSDP_KEYS[role]}.use_no_sync_for_gradient_accumulation": spec.fsdp.use_no_sync_for_gradient_accumulation,
        }
        return (*keys, *splitting, *(key for key, is_set in for_speed.items() if is_set))


def _use_while_working(role: str, footprints: dict[str, Footprint]) -> MemoryUse:
    """Returns a device's memory use while `role` works and the other roles are idle."""
    return sum(
        (footprint.working if other == role else footprint.idle for other, footprint in footprints.items()), MemoryUse()
    )


def _reward_bytes(config: Config, ranks: int) -> float:
    """Returns the bytes that reward workers take on the actor's fullest device."""
    reward, trainer = config.reward, config.trainer
    workers = math.ceil(reward.num_workers / ranks) if trainer.executor == "ray" else 1
    return workers * reward.shared_gpu_memory_gb * GIB if reward.shares_devices and trainer.device != "cpu" else 0
