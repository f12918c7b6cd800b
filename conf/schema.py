"""Every config key. Names and defaults follow verl's; docs/config-reference.md is generated from here."""

from dataclasses import dataclass, field, replace
from typing import Any

from conf.algorithm_schema import AGGREGATIONS, KL_ESTIMATORS, POLICY_LOSSES, AlgorithmConfig
from conf.architectures import ARCHITECTURES
from conf.data_schema import NO_REMOTE_CODE, DataConfig
from conf.frozen import Section
from conf.layout_schema import ALWAYS_CHUNKED, STRATEGIES, FSDPConfig, LogProbConfig, PoolConfig
from conf.megatron_schema import MegatronConfig, RouterReplayConfig
from conf.reward_schema import RewardConfig
from conf.rollout_schema import RolloutConfig
from conf.setting import section, setting
from conf.trainer_schema import ProfilerConfig, TrainerConfig

MODEL_PARTS = ("vision", "aligner", "language")

# Other spellings that verl or Hydra users type, by prefix.
ALIASES = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "hydra.run.dir": "trainer.default_local_dir",
    "hydra.sweep.dir": "trainer.default_local_dir",
    "critic.grad_clip": "critic.optim.clip_grad",
    "actor_rollout_ref.actor.grad_clip": "actor_rollout_ref.actor.optim.clip_grad",
    "actor_rollout_ref.actor.optim.warmup_style": "actor_rollout_ref.actor.optim.lr_scheduler_type",
    "actor_rollout_ref.actor.optim.lr_decay_style": "actor_rollout_ref.actor.optim.lr_scheduler_type",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "data.mm_processor_kwargs.max_pixels": "data.max_pixels",
    "data.mm_processor_kwargs.min_pixels": "data.min_pixels",
    "rollout.nnodes": "actor_rollout_ref.rollout.nnodes",
    "rollout.n_gpus_per_node": "actor_rollout_ref.rollout.n_gpus_per_node",
    "actor_rollout_ref.model.lora.merge": "actor_rollout_ref.rollout.merge_lora",
    "actor_rollout_ref.actor.megatron.router_replay": "actor_rollout_ref.actor.router_replay",
    "critic.model.fsdp_config": "critic.fsdp",
    "critic.fsdp_config": "critic.fsdp",
}
for _role, _section in (
    ("actor_rollout_ref.actor", "fsdp_config"),
    ("actor_rollout_ref.ref", "fsdp_config"),
    ("critic", "fsdp"),
):
    ALIASES[f"{_role}.{_section}.dtype"] = f"{_role}.{_section}.mixed_precision.param_dtype"
    ALIASES[f"{_role}.use_torch_compile"] = f"{_role}.{_section}.use_torch_compile"
    for _name in ("ulysses_sequence_parallel_size", "entropy_checkpointing", "entropy_from_logits_with_chunking"):
        ALIASES[f"{_role}.{_name}"] = f"{_role}.{_section}.{_name}"


@dataclass
class OverrideConfig(Section):
    attn_implementation: str | None = setting(
        None, "`sdpa` or `eager`: a GPU too takes the portable attention and plain norms."
    )


@dataclass
class LoraConfig(Section):
    lora_rank: int = setting(0, "Train adapters of this rank in place of the weights. 0: no LoRA.", at_least=0)
    lora_alpha: float = setting(16.0, "An adapter's output is scaled by this over the rank.", above=0)
    target_modules: Any = setting(
        "all-linear", "The linear layers to adapt: `all-linear`, a list of names' endings, or a regular expression."
    )
    exclude_modules: Any = setting(None, "Those of them to leave out, as a list or a regular expression.")
    lora_adapter_path: str | None = setting(
        None, "Start from this PEFT adapter, whose own settings replace the four others.", is_path=True
    )

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)


@dataclass
class ModelConfig(LoraConfig):
    path: str = setting("", "A Hugging Face folder or hub id of a supported family.")
    architecture: str | None = setting(
        None, "Set by the `model` group: what the plan takes an unreachable path for.", choices=tuple(ARCHITECTURES)
    )
    freeze: list[str] = setting([], "Parts that do not train.", choices=MODEL_PARTS)
    share_prefix: bool = setting(True, "Compute each prompt once per group. Off: once per response, to compare.")
    enable_gradient_checkpointing: bool = setting(True, "Recompute each layer's activations in the backward pass.")
    logits_chunk_size: int = setting(512, "Response tokens whose logits exist at once.", at_least=1)
    feature_cache_gb: float = setting(4.0, "Host GiB per process for a frozen tower's features.", at_least=0)
    use_remove_padding: bool = setting(True, "No effect: rows are always packed without padding.")
    use_fused_kernels: bool = setting(True, ALWAYS_CHUNKED)
    use_liger: bool = setting(False, "No effect: the fused kernels in use are PyTorch's.")
    use_shm: bool = setting(False, "No effect: each rank reads its own shard straight from the files.")
    trust_remote_code: bool = setting(False, NO_REMOTE_CODE)
    override_config: OverrideConfig = section(OverrideConfig)

    @property
    def allows_flash(self) -> bool:
        return self.override_config.attn_implementation not in ("sdpa", "eager")


@dataclass
class OptimConfig(Section):
    lr: float = setting(1e-6, "AdamW's peak learning rate.", at_least=0)
    betas: list[float] = setting([0.9, 0.999], "AdamW's two decay rates.", at_least=0, below=1)
    weight_decay: float = setting(0.01, "Decoupled decay, on every trained parameter.", at_least=0)
    clip_grad: float = setting(1.0, "Largest global gradient norm.", above=0)
    lr_scheduler_type: str = setting("constant", "The rate after warm-up.", choices=("constant", "cosine", "linear"))
    lr_warmup_steps: int = setting(-1, "Steps of linear warm-up from 0. Not positive: use the ratio.")
    lr_warmup_steps_ratio: float = setting(0.0, "Warm-up as a share of all steps.", at_least=0, at_most=1)
    min_lr_ratio: float = setting(0.0, "Where the decay ends, as a share of the peak.", at_least=0, at_most=1)
    override_optimizer_config: dict[str, Any] = setting({}, "Fields of Megatron's `OptimizerConfig`.")


@dataclass
class PolicyLossConfig(Section):
    loss_mode: str = setting("vanilla", "The per-token policy loss.", choices=POLICY_LOSSES, or_import_path=True)


@dataclass
class ActorConfig(Section):
    strategy: str = setting("fsdp2", "The training backend; `fsdp` means `fsdp2`.", choices=STRATEGIES)
    fsdp_config: FSDPConfig = section(FSDPConfig)
    megatron: MegatronConfig = section(MegatronConfig)
    router_replay: RouterReplayConfig = section(RouterReplayConfig)
    optim: OptimConfig = section(OptimConfig)
    policy_loss: PolicyLossConfig = section(PolicyLossConfig)
    loss_agg_mode: str = setting("token-mean", "How token losses become one number.", choices=AGGREGATIONS)
    loss_scale_factor: float | None = setting(
        None, "The divisor of `seq-mean-token-sum-norm`. Null: `data.max_response_length`.", above=0
    )
    ppo_epochs: int = setting(1, "Passes over a step's responses, in the same order.", at_least=1)
    ppo_mini_batch_size: int = setting(256, "Prompts per update. A smaller step is one update.", at_least=1)
    ppo_micro_batch_size_per_gpu: int | None = setting(None, "Responses per pass. Null: by tokens.", at_least=1)
    ppo_max_token_len_per_gpu: int = setting(8192, "Packed tokens per pass and rank, when going by tokens.", at_least=1)
    use_dynamic_bsz: bool = setting(False, "Go by tokens even if a size is set.")
    clip_ratio: float = setting(0.2, "Stands in for either bound below when that is null.", at_least=0)
    clip_ratio_low: float | None = setting(0.2, "The ratio is clipped below 1 minus this.", at_least=0)
    clip_ratio_high: float | None = setting(0.2, "The ratio is clipped above 1 plus this.", at_least=0)
    clip_ratio_c: float | None = setting(
        3.0, "Dual clip: the largest ratio under a negative advantage. Null: no limit.", above=1
    )
    tau_pos: float = setting(1.0, "`sapo`'s temperature under a positive advantage.", above=0)
    tau_neg: float = setting(1.05, "And under any other.", above=0)
    entropy_coeff: float = setting(0.0, "Weight of the entropy bonus.")
    use_kl_loss: bool = setting(False, "Add a KL term against the reference model to the loss.")
    kl_loss_coef: float = setting(0.001, "Weight of that term.", at_least=0)
    kl_loss_type: str = setting("low_var_kl", "Its estimator.", choices=KL_ESTIMATORS)
    freeze_vision_tower: bool = setting(False, "Adds `vision` and `aligner` to `model.freeze`.")


@dataclass
class RefConfig(LogProbConfig):
    strategy: str | None = setting(None, "Null: the actor's.", choices=STRATEGIES)
    megatron: MegatronConfig = section(MegatronConfig)
    fsdp_config: FSDPConfig = section(FSDPConfig)


@dataclass
class ActorRolloutRefConfig(Section):
    hybrid_engine: bool = setting(True, "Off: the engine gets a pool of its own, of one node unless it names more.")
    model: ModelConfig = section(ModelConfig)
    actor: ActorConfig = section(ActorConfig)
    ref: RefConfig = section(RefConfig)
    rollout: RolloutConfig = section(RolloutConfig)

    def __post_init__(self) -> None:
        if self.actor.freeze_vision_tower:
            self.model = replace(self.model, freeze=list(dict.fromkeys([*self.model.freeze, "vision", "aligner"])))


@dataclass
class CriticModelConfig(LoraConfig):
    path: str | None = setting(None, "Where the critic starts; it must read the actor's prompts. Null: the actor's.")
    override_config: OverrideConfig = section(OverrideConfig)


@dataclass
class CriticConfig(PoolConfig):
    strategy: str | None = setting(None, "Null: the actor's.", choices=STRATEGIES)
    megatron: MegatronConfig = section(MegatronConfig)
    fsdp: FSDPConfig = section(FSDPConfig)
    model: CriticModelConfig = section(CriticModelConfig)
    optim: OptimConfig = field(default_factory=lambda: OptimConfig(lr=1e-5))
    cliprange_value: float = setting(0.5, "How far an update may move a value.", at_least=0)
    ppo_mini_batch_size: int | None = setting(None, "Prompts per update. Null: as the actor.", at_least=1)
    ppo_micro_batch_size_per_gpu: int | None = setting(None, "Responses per pass. Null: as the actor.", at_least=1)
    ppo_max_token_len_per_gpu: int | None = setting(None, "Tokens per pass and rank. Null: as the actor.", at_least=1)
    use_dynamic_bsz: bool | None = setting(None, "Go by tokens even if a size is set. Null: as the actor.")
    ppo_epochs: int | None = setting(None, "Passes over a step's responses. Null: as the actor.", at_least=1)
    loss_agg_mode: str | None = setting(None, "Null: as the actor.", choices=AGGREGATIONS)


@dataclass
class RayInitConfig(Section):
    address: str | None = setting(
        "${oc.env:RAY_ADDRESS,null}", "A running cluster to join. Null: start one, on loopback."
    )
    num_cpus: int | None = setting(None, "Cores for the cluster that the driver starts. Null: all.", at_least=1)
    object_store_memory: int | None = setting(
        None, "Bytes of its object store, which holds the pixels. Null: Ray's choice, within /dev/shm.", at_least=1
    )
    runtime_env: dict[str, Any] = setting({}, "Ray's runtime environment for the workers, such as `env_vars.NAME`.")

    @property
    def env_vars(self) -> dict[str, str]:
        """As text, which Ray insists on and YAML may not give."""
        return {name: str(value) for name, value in (self.runtime_env.get("env_vars") or {}).items()}


@dataclass
class RayConfig(Section):
    ray_init: RayInitConfig = section(RayInitConfig)


@dataclass
class Config(Section):
    data: DataConfig = section(DataConfig)
    actor_rollout_ref: ActorRolloutRefConfig = section(ActorRolloutRefConfig)
    algorithm: AlgorithmConfig = section(AlgorithmConfig)
    critic: CriticConfig = section(CriticConfig)
    reward: RewardConfig = section(RewardConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    global_profiler: ProfilerConfig = section(ProfilerConfig)
    ray_kwargs: RayConfig = section(RayConfig)

    @property
    def sampling_seed(self) -> int:
        own = self.actor_rollout_ref.rollout.seed
        return self.trainer.seed if own is None else own

    @property
    def is_async(self) -> bool:
        return self.trainer.v1.trainer_mode == "separate_async"

    @property
    def replay_mode(self) -> str:
        roles = self.actor_rollout_ref
        mode = roles.actor.router_replay.mode
        return "R3" if mode == "disabled" and roles.rollout.enable_rollout_routing_replay else mode

    @property
    def needs_reference(self) -> bool:
        uses_kl = self.actor_rollout_ref.actor.use_kl_loss or self.algorithm.use_kl_in_reward
        return uses_kl and not self.trainer.val_only

    @property
    def roles(self) -> frozenset[str]:
        """The roles that the run starts a worker group for."""
        optional = {"ref": self.needs_reference, "critic": self.needs_critic}
        return frozenset({"actor", "rollout", "reward", *(role for role, is_needed in optional.items() if is_needed)})

    @property
    def reference_is_actor(self) -> bool:
        """Under LoRA, a colocated reference is the actor's own model with its adapters off."""
        roles = self.actor_rollout_ref
        return self.needs_reference and roles.model.uses_lora and not roles.ref.nnodes

    @property
    def needs_critic(self) -> bool:
        return self.algorithm.adv_estimator == "gae" and not self.trainer.val_only

    @property
    def critic_model(self) -> ModelConfig:
        """The actor's settings, but for those that the critic has itself."""
        actor = self.actor_rollout_ref.model
        return replace(actor, **{**vars(self.critic.model), "path": self.critic.model.path or actor.path})
