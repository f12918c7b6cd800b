"""Every config key. Names and defaults follow verl's; docs/config-reference.md is generated from here."""

from dataclasses import dataclass, field, replace
from typing import Any

from conf.actor_schema import ActorConfig, OptimConfig
from conf.algorithm_schema import AGGREGATIONS, AlgorithmConfig
from conf.aliases import ALIASES
from conf.data_schema import DataConfig
from conf.distillation_schema import TEACHER, DistillationConfig
from conf.frozen import Section
from conf.generate_schema import GenerateConfig
from conf.layout_schema import STRATEGIES, FSDPConfig, LogProbConfig, PoolConfig
from conf.megatron_schema import MegatronConfig
from conf.model_schema import CriticModelConfig, ModelConfig
from conf.reward_schema import AUTO_REWARD, RewardConfig
from conf.rollout_schema import RolloutConfig
from conf.setting import section, setting
from conf.trainer_schema import ProfilerConfig, TrainerConfig

__all__ = ["ALIASES", "ActorConfig", "ActorRolloutRefConfig", "Config", "CriticConfig", "RayInitConfig", "RefConfig"]


@dataclass
class RefConfig(LogProbConfig):
    include_adapter: bool = setting(
        False,
        "The reference has the adapter of `model.lora_adapter_path`, as it is at the start. It is then a model of its "
        "own, and not the actor's with the adapters off.",
    )
    sync_ref_model: bool = setting(False, "Move the reference towards the actor every `ref_model_sync_steps` steps.")
    ref_model_sync_steps: int = setting(512, "Steps between two moves of the reference.", at_least=1)
    ref_model_mixup_alpha: float = setting(
        0.6, "The actor's share in the reference after a move. With 1, it becomes a copy.", above=0, at_most=1
    )
    strategy: str | None = setting(None, "The reference model's backend. Defaults to the actor's.", choices=STRATEGIES)
    megatron: MegatronConfig = section(MegatronConfig)
    fsdp_config: FSDPConfig = section(FSDPConfig)


@dataclass
class ActorRolloutRefConfig(Section):
    hybrid_engine: bool = setting(
        True,
        "Colocate the rollout engine with the actor. If false, the engine gets its own resource pool, of one node "
        "unless `rollout.nnodes` asks for more.",
    )
    model: ModelConfig = section(ModelConfig)
    actor: ActorConfig = section(ActorConfig)
    ref: RefConfig = section(RefConfig)
    rollout: RolloutConfig = section(RolloutConfig)

    def __post_init__(self) -> None:
        if self.actor.freeze_vision_tower:
            self.model = replace(self.model, freeze=list(dict.fromkeys([*self.model.freeze, "vision", "aligner"])))


@dataclass
class CriticConfig(PoolConfig):
    strategy: str | None = setting(None, "The critic's training backend. Defaults to the actor's.", choices=STRATEGIES)
    megatron: MegatronConfig = section(MegatronConfig)
    fsdp: FSDPConfig = section(FSDPConfig)
    model: CriticModelConfig = section(CriticModelConfig)
    optim: OptimConfig = field(default_factory=lambda: OptimConfig(lr=1e-5))
    cliprange_value: float = setting(
        0.5, "Clip range of the value loss: how far a value may move from its old prediction.", at_least=0
    )
    ppo_mini_batch_size: int | None = setting(
        None, "Prompts per optimizer update. Defaults to the actor's value.", at_least=1
    )
    ppo_micro_batch_size_per_gpu: int | None = setting(
        None, "Responses per micro-batch on each rank. Defaults to the actor's value.", at_least=1
    )
    ppo_max_token_len_per_gpu: int | None = setting(
        None, "Packed tokens per micro-batch on each rank. Defaults to the actor's value.", at_least=1, by_plan=True
    )
    use_dynamic_bsz: bool | None = setting(
        None,
        "Size micro-batches by tokens, even if `ppo_micro_batch_size_per_gpu` is set. Defaults to the actor's value.",
    )
    ppo_epochs: int | None = setting(None, "Passes over a step's responses. Defaults to the actor's value.", at_least=1)
    shuffle: bool | None = setting(
        None, "Deal the groups into mini-batches in a new order for each pass. Defaults to the actor's value."
    )
    data_loader_seed: int | None = setting(
        None, "Seeds the order of `shuffle`. Defaults to the actor's value.", at_least=0
    )
    loss_agg_mode: str | None = setting(
        None,
        "How per-token value losses are aggregated into one loss. Defaults to the actor's value.",
        choices=AGGREGATIONS,
    )


@dataclass
class RayInitConfig(Section):
    address: str | None = setting(
        "${oc.env:RAY_ADDRESS,null}",
        "Address of a running Ray cluster to join. With null, the driver starts a local one on loopback.",
    )
    num_cpus: int | None = setting(
        None, "CPU cores of the Ray cluster that the driver starts. Defaults to all cores.", at_least=1
    )
    object_store_memory: int | None = setting(
        None,
        "Bytes of the object store, which holds the pixels, in the Ray cluster that the driver starts. By default Ray "
        "chooses a size that fits in /dev/shm.",
        at_least=1,
    )
    runtime_env: dict[str, Any] = setting({}, "Ray's runtime environment for the workers, such as `env_vars.NAME`.")

    @property
    def env_vars(self) -> dict[str, str]:
        """The workers' environment variables as strings. Ray requires strings, and YAML may give other types."""
        return {name: str(value) for name, value in (self.runtime_env.get("env_vars") or {}).items()}


@dataclass
class RayConfig(Section):
    ray_init: RayInitConfig = section(RayInitConfig)


@dataclass
class Config(Section):
    """The whole config of one run."""

    data: DataConfig = section(DataConfig)
    actor_rollout_ref: ActorRolloutRefConfig = section(ActorRolloutRefConfig)
    algorithm: AlgorithmConfig = section(AlgorithmConfig)
    critic: CriticConfig = section(CriticConfig)
    reward: RewardConfig = section(RewardConfig)
    distillation: DistillationConfig = section(DistillationConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    generate: GenerateConfig = section(GenerateConfig)
    global_profiler: ProfilerConfig = section(ProfilerConfig)
    ray_kwargs: RayConfig = section(RayConfig)

    @property
    def sampling_seed(self) -> int:
        """The seed for sampling responses: `rollout.seed` if it is set, and otherwise `trainer.seed`."""
        rollout_seed = self.actor_rollout_ref.rollout.seed
        return self.trainer.seed if rollout_seed is None else rollout_seed

    @property
    def is_async(self) -> bool:
        return self.trainer.v1.trainer_mode == "separate_async"

    @property
    def carries_groups(self) -> bool:
        """Whether a group may be begun in one step and continued in a later one."""
        return bool(self.actor_rollout_ref.rollout.partial_tokens or self.trainer.v1.batches_ahead)

    @property
    def is_deterministic(self) -> bool:
        """Whether the actor's backend has `full_determinism`. No result may then depend on timing."""
        actor = self.actor_rollout_ref.actor
        return (actor.megatron if actor.strategy == "megatron" else actor.fsdp_config).full_determinism

    @property
    def replay_mode(self) -> str:
        """The routing replay mode in effect: `disabled`, `R2` or `R3`."""
        roles = self.actor_rollout_ref
        mode = roles.actor.router_replay.mode
        return "R3" if mode == "disabled" and roles.rollout.enable_rollout_routing_replay else mode

    @property
    def reward_engine(self) -> str:
        """The engine that serves a chat model for the rewards."""
        actors = self.actor_rollout_ref.rollout.name
        return self.reward.reward_model.rollout.name or ("vllm" if actors == "native" else actors)

    @property
    def needs_reference(self) -> bool:
        uses_kl = self.actor_rollout_ref.actor.use_kl_loss or self.algorithm.use_kl_in_reward
        return uses_kl and not self.trainer.val_only

    @property
    def generates(self) -> bool:
        """Whether the run has an engine and rewards. SFT has them only to validate with a reward that the user set."""
        reward, has_validation = self.reward, bool(self.data.val_files or self.data.val_ratio)
        has_reward = bool(reward.custom_reward_function.path) or reward.functions not in ([], [AUTO_REWARD])
        return not self.algorithm.sft.enable or (has_validation and has_reward)

    @property
    def roles(self) -> frozenset[str]:
        """The roles that the run starts a worker group for."""
        optional = {"ref": self.needs_reference, "critic": self.needs_critic, TEACHER: self.distills}
        optional["reward_model"] = self.reward.reward_model.enable
        optional |= dict.fromkeys(("rollout", "reward"), self.generates)
        return frozenset({"actor", *(role for role, is_needed in optional.items() if is_needed)})

    @property
    def reference_is_actor(self) -> bool:
        """Whether the reference is the actor's model with its adapters off, as it is when colocated under LoRA."""
        roles = self.actor_rollout_ref
        return self.needs_reference and roles.model.uses_lora and not (roles.ref.nnodes or roles.ref.include_adapter)

    @property
    def distills(self) -> bool:
        return self.distillation.enabled and not self.trainer.val_only

    @property
    def distills_on_replies(self) -> bool:
        """Whether a step may distil on the rows' own replies, in place of the actor's responses."""
        return self.distills and self.distillation.on_policy_prob < 1

    @property
    def reads_replies(self) -> bool:
        """Whether rows are read, and measured, as whole conversations."""
        return self.algorithm.sft.enable or self.distills_on_replies

    @property
    def needs_critic(self) -> bool:
        return self.algorithm.adv_estimator == "gae" and not self.trainer.val_only

    @property
    def critic_model(self) -> ModelConfig:
        """The critic's model config: the actor's, with the keys of `critic.model` replaced."""
        actor, critic = self.actor_rollout_ref.model, self.critic.model
        changes = {**vars(critic), "path": critic.path or actor.path}
        if critic.gradient_checkpointing_layers is None:
            del changes["gradient_checkpointing_layers"]
        return replace(actor, **changes)
