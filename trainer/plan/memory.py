"""Memory on each pool's devices, phase by phase, against their size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from conf.schema import Config
from trainer.layout.engine import sleep_level
from trainer.layout.specs import FSDP_KEYS, ROLE_KEYS
from trainer.plan.activations import Lengths
from trainer.plan.engine_memory import beyond_share, engine_footprint, kv_bytes_per_token, share_limit
from trainer.plan.footprints import Footprint, Use, model_footprint
from trainer.plan.hardware import GIB, Capacity
from trainer.plan.models import ModelSize
from trainer.plan.pixels import pixels_on_a_node
from trainer.plan.results import CheckResult, CheckStatus
from trainer.plan.rules import ENGINE_SIZE, megatron_keys, rank_keys
from workers.cluster.group import PoolShape
from workers.specs.model import ModelSpec

PHASES = {"rollout": "generation", "ref": "reference pass", "critic": "critic's update", "actor": "actor's update"}
# The allocator's fragments and the libraries' buffers need the rest. An engine counts its own in its share.
_TIGHT, _TIGHT_WITH_ENGINE = 0.9, 0.95
# A lowered share fills a device this far. The rank beside the engine has a CUDA context and NCCL's buffers too.
_FILLED_BY_ENGINE = 0.93
_ENGINE_ACTIVATIONS = 0.025  # Of a device. vLLM takes them out of its share before it sizes its cache.
_ROLLOUT = "actor_rollout_ref.rollout"


@dataclass(frozen=True)
class PoolMemory:
    phases: dict[str, Use]  # By the role that works.
    host: float  # Bytes on each node, with the pixels.
    pixels: float


class Memory:
    def __init__(
        self,
        config: Config,
        specs: dict[str, ModelSpec],
        pools: dict[str, PoolShape],
        models: dict[str, ModelSize],
        lengths: Lengths,
        capacity: Capacity,
        image_tokens: float,
    ) -> None:
        """`image_tokens` is a prompt's mean."""
        self.config, self.specs, self.capacity = config, specs, capacity
        self.share_key, self.share_limit = share_limit(config)
        spec, model = specs["actor"], models["actor"]
        one_sequence = (lengths.prompt + lengths.response) * kv_bytes_per_token(config, spec, model)
        self.useful_cache = one_sequence + _ENGINE_ACTIVATIONS * capacity.device
        by_pool: dict[str, dict[str, Footprint]] = {pool: {} for pool in pools}
        for role in PHASES:
            if role in specs and not (role == "ref" and config.reference_is_actor):
                pool = role if role in pools else "actor"
                by_pool[pool][role] = model_footprint(
                    config, role, specs[role], models[role], pools[pool].ranks, lengths
                )
        of_rewards = {"actor": Use(weights=_shared_with_rewards(config, pools["actor"].ranks))}

        pool = "rollout" if "rollout" in pools else "actor"
        self.engine_share, self.others = self._share_beside(by_pool[pool], of_rewards.get(pool, Use()))
        engine = engine_footprint(config, spec, model, pools[pool].ranks, lengths, self.engine_share, capacity.device)
        by_pool[pool] = {"rollout": engine, **by_pool[pool]}

        self._roles = {pool: list(footprints) for pool, footprints in by_pool.items()}
        features = spec.config.feature_cache_gb * GIB if model.cached.total else 0
        self.pools = {}
        for pool, footprints in by_pool.items():
            phases = {role: _while_working(role, footprints) + of_rewards.get(pool, Use()) for role in footprints}
            pixels = pixels_on_a_node(config, model, pool, pools, image_tokens)
            of_a_rank = features + sum(own.host for own in footprints.values())
            self.pools[pool] = PoolMemory(phases, pools[pool].per_node * of_a_rank + pixels, pixels)
        if config.trainer.val_only and "rollout" not in pools:
            del self.pools["actor"].phases["actor"]

    @property
    def lowered_share(self) -> str | None:
        """Says so, if the engine gets less than the config allows."""
        if self.engine_share == self.share_limit:
            return None
        when = "" if self.config.trainer.val_only else " once AdamW's state exists"
        return (
            f"The engine's share is lowered from {self.share_key}={self.share_limit} to {self.engine_share}, since the "
            f"other roles hold {self.others / GIB:.1f} of a device's {self.capacity.device / GIB:.1f} GiB{when}."
        )

    def checks(self) -> Iterator[CheckResult]:
        for pool, memory in self.pools.items():
            for role, use in memory.phases.items():
                yield from self._of_phase(pool, role, use)
            if memory.host > self.capacity.host and self.config.trainer.device != "cpu":
                text = (
                    f"The {pool}'s pool takes {memory.host / GIB:.0f} GiB of host memory on each node for offload and "
                    f"caches, {memory.pixels / GIB:.0f} GiB of it for pixels. The plan expects "
                    f"{self.capacity.host / GIB:.0f} GiB there."
                )
                yield CheckResult(
                    CheckStatus.OVERFLOWS, text, rank_keys(pool)[:1], memory.host / self.capacity.host - 1
                )

    def _share_beside(self, neighbours: dict[str, Footprint], of_rewards: Use) -> tuple[float, float]:
        """The engine's share of its device, and the bytes that the other roles there hold while it is awake."""
        config, rollout = self.config, self.config.actor_rollout_ref.rollout
        if config.trainer.device == "cpu" or not neighbours:
            return self.share_limit, 0
        held, limit = _while_working("rollout", neighbours).total, _FILLED_BY_ENGINE
        if rollout.name != "native" and not sleep_level(config):
            held, limit = max(_while_working(role, neighbours).total for role in neighbours), _TIGHT
        held += of_rewards.total
        left = math.floor(100 * (limit - beyond_share(config) - held / self.capacity.device)) / 100
        return max(0.0, min(self.share_limit, left)), held

    def _of_phase(self, pool: str, role: str, use: Use) -> Iterator[CheckResult]:
        size, rollout = self.capacity.device, self.config.actor_rollout_ref.rollout
        on_cpu = self.config.trainer.device == "cpu"
        limit = f"a device has {size / GIB:.1f} GiB ({self.capacity.origin})"
        has_share = role == "rollout" and not on_cpu
        tight = _TIGHT_WITH_ENGINE if has_share else _TIGHT
        if use.state > size:
            text = (
                f"In the {PHASES[role]}, weights, gradients and optimizer alone take {use.state / GIB:.1f} GiB, "
                f"and {limit}." + " Use device=gpu or device=npu, LoRA, or a smaller model." * on_cpu
            )
            yield CheckResult(CheckStatus.REFUSES, text, self._state_keys(pool, role), use.state / size - 1)
        elif has_share and rollout.name != "native" and use.kv_cache < self.useful_cache:
            needed, given = use.engine_weights + self.useful_cache, self.engine_share * size
            cause, keys = f"{self.share_key}={self.engine_share} gives it", (self.share_key, ENGINE_SIZE)
            if self.lowered_share:
                cause = f"the other roles hold {self.others / GIB:.1f} GiB, which leaves it"
            text = (
                f"The engine needs {needed / GIB:.1f} GiB for its {use.engine_weights / GIB:.1f} GiB of weights and a "
                f"useful cache, but {cause} {given / GIB:.1f} GiB: {limit}."
            )
            cures = self._state_keys(pool, role) if self.lowered_share else keys
            yield CheckResult(CheckStatus.REFUSES, text, cures, (needed - given) / size)
        elif use.total > tight * size:
            fit = "may not fit" if use.total > size else "is a tight fit"
            text = f"The {PHASES[role]} {fit}: it may take {use.total / GIB:.1f} GiB, and {limit}."
            verdict = CheckStatus.OVERFLOWS if use.total > size else CheckStatus.TIGHT
            yield CheckResult(
                verdict, text, (*self._state_keys(pool, role), *self._batch_keys(role)), use.total / size - tight
            )

    def _state_keys(self, pool: str, working: str) -> tuple[str, ...]:
        if self.config.trainer.device == "cpu":
            return ()  # Offload and more ranks only move things about in the same memory.
        keys = list(rank_keys(pool))
        for role in self._roles[pool]:
            if role == "rollout":
                keys += [f"{_ROLLOUT}.free_cache_engine"] + [ENGINE_SIZE, f"{_ROLLOUT}.name"] * (role == working)
                continue
            if self.specs[role].megatron:
                section, parked = f"{ROLE_KEYS[role]}.megatron", ["param", "grad", "optimizer"]
                keys += megatron_keys(self.config, role).values()
                keys += [f"{ROLE_KEYS[role]}.optim.override_optimizer_config.optimizer_cpu_offload"] * (role != "ref")
            else:
                section, parked = FSDP_KEYS[role], ["param", "optimizer"]
                keys += [f"{section}.fsdp_size", f"{section}.offload_policy"]
            if role != working:
                keys += [f"{section}.{what}_offload" for what in parked[: 1 if role == "ref" else None]]
        return tuple(dict.fromkeys(keys))

    def _batch_keys(self, role: str) -> tuple[str, ...]:
        if role == "rollout":
            return (f"{_ROLLOUT}.max_num_seqs", self.share_key)
        prefix = f"{ROLE_KEYS[role]}.{'log_prob' if role == 'ref' else 'ppo'}"
        keys = (f"{prefix}_micro_batch_size_per_gpu", f"{prefix}_max_token_len_per_gpu")
        splitting = () if self.specs[role].megatron else (f"{FSDP_KEYS[role]}.ulysses_sequence_parallel_size",)
        return (*keys, *splitting, "actor_rollout_ref.model.enable_gradient_checkpointing")


def _while_working(role: str, footprints: dict[str, Footprint]) -> Use:
    return sum((own.working if other == role else own.resting for other, own in footprints.items()), Use())


def _shared_with_rewards(config: Config, ranks: int) -> float:
    """Bytes on the actor's fullest device."""
    reward, trainer = config.reward, config.trainer
    workers = math.ceil(reward.num_workers / ranks) if trainer.executor == "ray" else 1
    return workers * reward.shared_gpu_memory_gb * GIB if reward.shares_devices and trainer.device != "cpu" else 0
