"""Memory on each pool's devices, phase by phase, against their size."""

from collections.abc import Iterator
from dataclasses import dataclass

from conf.schema import Config
from trainer.layout import FSDP_KEYS, ROLE_KEYS
from trainer.plan.activations import Lengths
from trainer.plan.engine_memory import engine_footprint, kv_bytes_per_token
from trainer.plan.findings import Finding, Verdict
from trainer.plan.footprints import Footprint, Use, model_footprint
from trainer.plan.hardware import GIB, Capacity
from trainer.plan.models import ModelSize
from trainer.plan.rules import ENGINE_SIZE, megatron_keys, rank_keys
from workers.cluster.group import PoolShape
from workers.rank import ModelSpec

PHASES = {"rollout": "generation", "ref": "reference pass", "critic": "critic's update", "actor": "actor's update"}
# The allocator's fragments and the libraries' buffers need the rest. An engine counts its own in its share.
_TIGHT, _TIGHT_WITH_ENGINE = 0.9, 0.95
_ROLLOUT = "actor_rollout_ref.rollout"


@dataclass(frozen=True)
class PoolMemory:
    phases: dict[str, Use]  # By the role that works.
    host: float  # Bytes on each node.


class Memory:
    def __init__(
        self,
        config: Config,
        specs: dict[str, ModelSpec],
        pools: dict[str, PoolShape],
        models: dict[str, ModelSize],
        lengths: Lengths,
        capacity: Capacity,
    ) -> None:
        self.config, self.specs, self.capacity = config, specs, capacity
        self.one_sequence = (lengths.prompt + lengths.response) * kv_bytes_per_token(
            config, specs["actor"], models["actor"]
        )
        by_pool: dict[str, dict[str, Footprint]] = {pool: {} for pool in pools}
        for role in PHASES:
            pool = role if role in pools else "actor"
            ranks = pools[pool].ranks
            if role == "rollout":
                own = engine_footprint(config, specs["actor"], models["actor"], ranks, lengths, capacity.device)
            elif role in specs and not (role == "ref" and config.reference_is_actor):
                own = model_footprint(config, role, specs[role], models[role], ranks, lengths)
            else:
                continue
            by_pool[pool][role] = own
        self._roles = {pool: list(footprints) for pool, footprints in by_pool.items()}
        features = specs["actor"].config.feature_cache_gb * GIB if models["actor"].cached.total else 0
        self.pools = {
            pool: PoolMemory(
                {role: _while_working(role, footprints) for role in footprints},
                pools[pool].per_node * (features + sum(own.host for own in footprints.values())),
            )
            for pool, footprints in by_pool.items()
        }
        if config.trainer.val_only and "rollout" not in pools:
            del self.pools["actor"].phases["actor"]

    def findings(self) -> Iterator[Finding]:
        for pool, memory in self.pools.items():
            for role, use in memory.phases.items():
                yield from self._of_phase(pool, role, use)
            if memory.host > self.capacity.host and self.config.trainer.device != "cpu":
                text = (
                    f"What the {pool}'s pool offloads takes {memory.host / GIB:.0f} GiB of host memory on each node, "
                    f"more than the {self.capacity.host / GIB:.0f} GiB that the plan expects there."
                )
                yield Finding(Verdict.OVERFLOWS, text, rank_keys(pool)[:1], memory.host / self.capacity.host - 1)

    def _of_phase(self, pool: str, role: str, use: Use) -> Iterator[Finding]:
        size, rollout = self.capacity.device, self.config.actor_rollout_ref.rollout
        on_cpu = self.config.trainer.device == "cpu"
        limit = f"a device has {size / GIB:.1f} GiB ({self.capacity.origin})"
        has_share = role == "rollout" and rollout.name != "native" and not on_cpu
        share = f"{_ROLLOUT}.gpu_memory_utilization={rollout.gpu_memory_utilization}"
        short = Verdict.OVERFLOWS if use.total > size else Verdict.TIGHT
        if use.state > size:
            text = (
                f"In the {PHASES[role]}, weights, gradients and optimizer alone take {use.state / GIB:.1f} GiB, "
                f"and {limit}." + " Use device=gpu or device=npu, LoRA, or a smaller model." * on_cpu
            )
            yield Finding(Verdict.REFUSES, text, self._state_keys(pool, role), use.state / size - 1)
        elif has_share and use.kv_cache < self.one_sequence:
            text = (
                f"{share} leaves no cache for one response beside the engine's "
                f"{use.engine_weights / GIB:.1f} GiB of weights: {limit}."
            )
            yield Finding(Verdict.OVERFLOWS, text, (f"{_ROLLOUT}.gpu_memory_utilization", ENGINE_SIZE), 1)
        elif has_share and use.total > _TIGHT_WITH_ENGINE * size:
            engine = use.engine_weights + use.kv_cache
            text = (
                f"{share} gives the engine {engine / GIB:.1f} GiB while the other roles keep "
                f"{(use.total - engine) / GIB:.1f} GiB, and {limit}."
            )
            keys = (*self._state_keys(pool, role), f"{_ROLLOUT}.gpu_memory_utilization")
            yield Finding(short, text, keys, use.total / size - _TIGHT_WITH_ENGINE)
        elif not has_share and use.total > _TIGHT * size:
            fit = "may not fit" if use.total > size else "is a tight fit"
            text = f"The {PHASES[role]} {fit}: it may take {use.total / GIB:.1f} GiB, and {limit}."
            keys = (*self._state_keys(pool, role), *self._batch_keys(role))
            yield Finding(short, text, keys, use.total / size - _TIGHT)

    def _state_keys(self, pool: str, working: str) -> tuple[str, ...]:
        if self.config.trainer.device == "cpu":
            return ()  # Offload and more ranks only move things about in the same memory.
        keys = list(rank_keys(pool))
        for role in self._roles[pool]:
            if role == "rollout":
                keys += [ENGINE_SIZE, f"{_ROLLOUT}.name"] if role == working else [f"{_ROLLOUT}.free_cache_engine"]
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
            return (f"{_ROLLOUT}.max_num_seqs",)
        prefix = f"{ROLE_KEYS[role]}.{'log_prob' if role == 'ref' else 'ppo'}"
        keys = (f"{prefix}_micro_batch_size_per_gpu", f"{prefix}_max_token_len_per_gpu")
        splitting = () if self.specs[role].megatron else (f"{FSDP_KEYS[role]}.ulysses_sequence_parallel_size",)
        return (*keys, *splitting, "actor_rollout_ref.model.enable_gradient_checkpointing")


def _while_working(role: str, footprints: dict[str, Footprint]) -> Use:
    return sum((own.working if other == role else own.resting for other, own in footprints.items()), Use())
