"""Every config key. Names and defaults follow verl's; docs/config-reference.md is generated from here."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from conf.algorithm_schema import AGGREGATIONS, KL_ESTIMATORS, POLICY_LOSSES, AlgorithmConfig
from conf.architectures import ARCHITECTURES
from conf.data_schema import NO_REMOTE_CODE, DataConfig
from conf.distillation_schema import TEACHER, DistillationConfig
from conf.frozen import Section
from conf.generate_schema import GenerateConfig
from conf.layout_schema import ALWAYS_CHUNKED, STRATEGIES, FSDPConfig, LogProbConfig, PoolConfig
from conf.megatron_schema import MegatronConfig, RouterReplayConfig
from conf.reward_schema import AUTO_REWARD, RewardConfig
from conf.rollout_schema import RolloutConfig
from conf.setting import section, setting
from conf.trainer_schema import ProfilerConfig, TrainerConfig

MODEL_PARTS = ("vision", "aligner", "language")

# Maps other spellings that verl or Hydra users type to the real keys. An alias also matches as a prefix.
ALIASES = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.max_concurrent": "reward.max_concurrent",
    "reward_model.timeout": "reward.timeout_s",
    "reward.timeout": "reward.timeout_s",
    "hydra.run.dir": "trainer.default_local_dir",
    "hydra.sweep.dir": "trainer.default_local_dir",
    "critic.grad_clip": "critic.optim.clip_grad",
    "actor_rollout_ref.actor.grad_clip": "actor_rollout_ref.actor.optim.clip_grad",
    "actor_rollout_ref.actor.optim.warmup_style": "actor_rollout_ref.actor.optim.lr_scheduler_type",
    "actor_rollout_ref.actor.optim.lr_decay_style": "actor_rollout_ref.actor.optim.lr_scheduler_type",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "data.mm_processor_kwargs.max_pixels": "data.max_pixels",
    "data.mm_processor_kwargs.min_pixels": "data.min_pixels",
    "data.override_chat_template": "actor_rollout_ref.model.custom_chat_template",
    "rollout.nnodes": "actor_rollout_ref.rollout.nnodes",
    "rollout.n_gpus_per_node": "actor_rollout_ref.rollout.n_gpus_per_node",
    "actor_rollout_ref.model.lora.merge": "actor_rollout_ref.rollout.merge_lora",
    "actor_rollout_ref.actor.megatron.router_replay": "actor_rollout_ref.actor.router_replay",
    "critic.model.fsdp_config": "critic.fsdp",
    "critic.fsdp_config": "critic.fsdp",
    # Aliases apply in order, so any other key of the older `reward_model` section must come before these.
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.model": "reward.reward_model",
    "reward_model": "reward.reward_model",
}
for _model in ("actor_rollout_ref.model", "critic.model"):  # Under Megatron, verl has its LoRA keys in a section.
    ALIASES |= {f"{_model}.lora.{_name}": f"{_model}.lora_{_name}" for _name in ("rank", "alpha", "adapter_path")}
    for _name in ("target_modules", "exclude_modules", "lora_A_init_method"):
        ALIASES[f"{_model}.lora.{_name}"] = f"{_model}.{_name}"
for _role, _section in (
    ("actor_rollout_ref.actor", "fsdp_config"),
    ("actor_rollout_ref.ref", "fsdp_config"),
    ("critic", "fsdp"),
    ("reward.reward_model", "fsdp_config"),
):
    ALIASES[f"{_role}.{_section}.dtype"] = f"{_role}.{_section}.mixed_precision.param_dtype"
    ALIASES[f"{_role}.use_torch_compile"] = f"{_role}.{_section}.use_torch_compile"
    for _name in ("ulysses_sequence_parallel_size", "entropy_checkpointing", "entropy_from_logits_with_chunking"):
        ALIASES[f"{_role}.{_name}"] = f"{_role}.{_section}.{_name}"


@dataclass
class OverrideConfig(Section):
    attn_implementation: str | None = setting(
        None, "With `sdpa` or `eager`, a GPU uses the portable attention and unfused norms, as a CPU does."
    )


@dataclass
class LoraConfig(Section):
    lora_rank: int = setting(
        0, "Rank of the LoRA adapters, which are trained instead of the full weights. 0 turns LoRA off.", at_least=0
    )
    lora_alpha: float = setting(
        16.0, "LoRA's alpha. An adapter's output is scaled by alpha divided by the rank.", above=0
    )
    target_modules: Any = setting(
        "all-linear",
        "The linear layers that get LoRA adapters: `all-linear`, a list of name suffixes, or a regular expression.",
    )
    exclude_modules: Any = setting(None, "Layers to exclude from `target_modules`, as a list or a regular expression.")
    lora_adapter_path: str | None = setting(
        None,
        "A PEFT adapter to start from. Its settings replace `lora_rank`, `lora_alpha`, `target_modules` and "
        "`exclude_modules`.",
        is_path=True,
    )
    lora_A_init_method: str = setting("kaiming", "No effect: new adapters start as PEFT's do.", choices=("kaiming",))

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)


@dataclass
class ModelConfig(LoraConfig):
    path: str = setting("", "The pretrained model: a Hugging Face folder or hub id of a supported family.")
    family: str | None = setting(
        None,
        "Your own `Family` subclass, which serves every role whose model has its `model_type`: `file.py:Class`.",
        or_import_path=True,
    )
    architecture: str | None = setting(
        None,
        "The architecture that `trainer.plan` assumes if it cannot reach the model's `path`. The `model` group sets "
        "it.",
        choices=tuple(ARCHITECTURES),
    )
    custom_chat_template: str | None = setting(
        None,
        "A Jinja chat template, as text or as a file. It replaces the model's own, in exports too. "
        "`with_tools` adds tools to the model's own.",
    )
    freeze: list[str] = setting([], "Parts of the model that are not trained.", choices=MODEL_PARTS)
    share_prefix: bool = setting(
        True, "Compute each prompt once per group. Turn it off to compare with computing it once per response."
    )
    enable_gradient_checkpointing: bool | None = setting(
        None,
        "Recompute each layer's activations in the backward pass. With null, the plan chooses how many layers.",
        by_plan=True,
    )
    gradient_checkpointing_layers: int | None = setting(
        None,
        "Recompute only this many decoder layers, and the same fraction of the tower's blocks.",
        at_least=0,
        by_plan=True,
    )
    logits_chunk_size: int = setting(
        1024, "Number of response tokens whose logits are held in memory at once.", at_least=1
    )
    feature_cache_gb: float = setting(
        4.0, "The most GiB on each device for caching a frozen vision tower's features.", at_least=0
    )
    use_remove_padding: bool = setting(True, "No effect: sequences are always packed without padding.")
    use_fused_kernels: bool = setting(True, ALWAYS_CHUNKED)
    use_liger: bool = setting(False, "No effect: the fused kernels in use are PyTorch's.")
    use_shm: bool = setting(False, "No effect: each rank reads its own shard straight from the files.")
    trust_remote_code: bool = setting(False, NO_REMOTE_CODE)
    override_config: OverrideConfig = section(OverrideConfig)

    @property
    def allows_flash(self) -> bool:
        """Whether the config permits flash attention on a device that has it."""
        return self.override_config.attn_implementation not in ("sdpa", "eager")

    def recomputed(self, count: int, decoder_layers: int) -> int:
        """Returns how many of `count` layers are recomputed: the decoder's, a pipeline stage's or the tower's."""
        if self.gradient_checkpointing_layers is None:
            return 0 if self.enable_gradient_checkpointing is False else count
        return min(count, math.ceil(count * self.gradient_checkpointing_layers / decoder_layers))


@dataclass
class OptimConfig(Section):
    lr: float = setting(1e-6, "AdamW's peak learning rate.", at_least=0)
    betas: list[float] = setting([0.9, 0.999], "AdamW's two decay rates.", at_least=0, below=1)
    weight_decay: float = setting(
        0.01, "AdamW's decoupled weight decay, applied to every trained parameter.", at_least=0
    )
    clip_grad: float = setting(1.0, "The global gradient norm is clipped to this value.", above=0)
    lr_scheduler_type: str = setting(
        "constant", "The learning rate schedule after warm-up.", choices=("constant", "cosine", "linear")
    )
    lr_warmup_steps: int = setting(
        -1, "Steps of linear warm-up from 0. With 0 or less, `lr_warmup_steps_ratio` applies."
    )
    lr_warmup_steps_ratio: float = setting(
        0.0, "Length of the warm-up, as a fraction of all steps.", at_least=0, at_most=1
    )
    min_lr_ratio: float = setting(
        0.0, "The learning rate at the end of the decay, as a fraction of `lr`.", at_least=0, at_most=1
    )
    override_optimizer_config: dict[str, Any] = setting({}, "Overrides for fields of Megatron's `OptimizerConfig`.")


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
    loss_agg_mode: str = setting(
        "token-mean", "How per-token losses are aggregated into one loss.", choices=AGGREGATIONS
    )
    loss_scale_factor: float | None = setting(
        None, "The divisor of `loss_agg_mode=seq-mean-token-sum-norm`. Defaults to `data.max_response_length`.", above=0
    )
    ppo_epochs: int = setting(1, "Passes over a step's responses, each in the same order.", at_least=1)
    ppo_mini_batch_size: int = setting(
        256, "Prompts per optimizer update. A step with fewer prompts makes one update.", at_least=1
    )
    ppo_micro_batch_size_per_gpu: int | None = setting(
        None,
        "Responses per micro-batch on each rank. With null, micro-batches are sized by `ppo_max_token_len_per_gpu`.",
        at_least=1,
    )
    ppo_max_token_len_per_gpu: int | None = setting(
        None,
        "Packed tokens per micro-batch on each rank, when micro-batches are sized by tokens. With null, the plan "
        "chooses a number for each pass.",
        at_least=1,
        by_plan=True,
    )
    use_dynamic_bsz: bool = setting(
        False, "Size micro-batches by tokens, even if `ppo_micro_batch_size_per_gpu` is set."
    )
    clip_ratio: float = setting(
        0.2, "The value used for `clip_ratio_low` or `clip_ratio_high` when that key is null.", at_least=0
    )
    clip_ratio_low: float | None = setting(
        0.2, "PPO's lower clip range: the probability ratio is clipped at 1 minus this value.", at_least=0
    )
    clip_ratio_high: float | None = setting(
        0.2, "PPO's upper clip range: the probability ratio is clipped at 1 plus this value.", at_least=0
    )
    clip_ratio_c: float | None = setting(
        3.0,
        "Dual-clip PPO's limit on the probability ratio where the advantage is negative. Null means no limit.",
        above=1,
    )
    tau_pos: float = setting(1.0, "Temperature of the `sapo` loss where the advantage is positive.", above=0)
    tau_neg: float = setting(1.05, "Temperature of the `sapo` loss where the advantage is zero or negative.", above=0)
    entropy_coeff: float = setting(0.0, "Weight of the entropy bonus.")
    use_kl_loss: bool = setting(False, "Add a KL term against the reference model to the loss.")
    kl_loss_coef: float = setting(0.001, "Weight of the KL term that `use_kl_loss` adds.", at_least=0)
    kl_loss_type: str = setting(
        "low_var_kl", "The KL estimator for the term that `use_kl_loss` adds.", choices=KL_ESTIMATORS
    )
    freeze_vision_tower: bool = setting(
        False, "Freeze the vision tower, by adding `vision` and `aligner` to `model.freeze`."
    )


@dataclass
class RefConfig(LogProbConfig):
    include_adapter: bool = setting(
        False,
        "The reference has the adapter of `model.lora_adapter_path`, as it is at the start. It is then a model of its "
        "own, and not the actor's with the adapters off.",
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
class CriticModelConfig(LoraConfig):
    path: str | None = setting(
        None,
        "The pretrained model that the critic starts from. It must be able to read the actor's encoded prompts. "
        "Defaults to the actor's.",
    )
    gradient_checkpointing_layers: int | None = setting(
        None, "Recompute only this many decoder layers. Defaults to the actor's value.", at_least=0, by_plan=True
    )
    override_config: OverrideConfig = section(OverrideConfig)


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
