"""The keys of `actor_rollout_ref.actor`: the optimizer, the loss and the batch sizes."""

from dataclasses import dataclass
from typing import Any

from conf.algorithm_schema import AGGREGATIONS, COVARIANCE_LOSSES, KL_ESTIMATORS, POLICY_LOSSES
from conf.frozen import Section
from conf.layout_schema import STRATEGIES, FSDPConfig
from conf.megatron_schema import MegatronConfig, RouterReplayConfig
from conf.setting import section, setting


@dataclass
class OptimConfig(Section):
    lr: float = setting(1e-6, "AdamW's peak learning rate.", at_least=0)
    vit_lr: float | None = setting(None, "The vision tower's peak learning rate. Default: `lr`.", above=0)
    aligner_lr: float | None = setting(None, "The aligner's peak learning rate. Default: `lr`.", above=0)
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

    @property
    def part_rates(self) -> dict[str, float]:
        """The peak rate of each part of the model that has its own."""
        return {part: rate for part, rate in (("vision", self.vit_lr), ("aligner", self.aligner_lr)) if rate}


@dataclass
class PolicyLossConfig(Section):
    loss_mode: str = setting("vanilla", "The per-token policy loss.", choices=POLICY_LOSSES, or_import_path=True)
    loss_kwargs: dict[str, Any] = setting({}, "Keyword arguments for a loss of your own.")
    clip_cov_ratio: float = setting(
        0.0002, "The share of a mini-batch's tokens whose loss `clip_cov` sets to zero.", above=0, at_most=1
    )
    clip_cov_lb: float = setting(1.0, "`clip_cov` chooses among tokens whose covariance is above this value.")
    clip_cov_ub: float = setting(5.0, "`clip_cov` chooses among tokens whose covariance is below this value.")
    kl_cov_ratio: float = setting(
        0.0002, "The share of a mini-batch's tokens that `kl_cov` penalizes.", above=0, at_most=1
    )
    ppo_kl_coef: float = setting(0.1, "Weight of the penalty of `kl_cov`.", at_least=0)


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
    ppo_epochs: int = setting(1, "Passes over a step's responses.", at_least=1)
    shuffle: bool = setting(False, "Shuffle the groups before splitting them into mini-batches, in each PPO epoch.")
    data_loader_seed: int | None = setting(None, "Seeds the order of `shuffle`. Default: `trainer.seed`.", at_least=0)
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
    top_entropy_quantile: float = setting(
        1.0, "The policy loss keeps this share of a mini-batch's tokens: those of highest entropy.", above=0, at_most=1
    )
    off_policy_sequence_mask_delta: float | None = setting(
        None,
        "The policy loss drops a response whose advantage is negative, if its mean log-prob has fallen by more than "
        "this since it was generated. Null turns it off.",
        above=0,
    )
    off_policy_sequence_mask_source: str = setting(
        "old",
        "Whether `off_policy_sequence_mask_delta` measures the fall from the trainer's old log-probs, or the engine's.",
        choices=("old", "rollout"),
    )
    entropy_coeff: float = setting(0.0, "Weight of the entropy bonus.")
    use_kl_loss: bool = setting(False, "Add a KL term against the reference model to the loss.")
    kl_loss_coef: float = setting(0.001, "Weight of the KL term that `use_kl_loss` adds.", at_least=0)
    kl_loss_type: str = setting(
        "low_var_kl", "The KL estimator for the term that `use_kl_loss` adds.", choices=KL_ESTIMATORS
    )
    use_unbiased_kl: bool = setting(
        False, "Multiply each token's term of `use_kl_loss` by the ratio of its current to its old probability."
    )
    freeze_vision_tower: bool = setting(
        False, "Freeze the vision tower, by adding `vision` and `aligner` to `model.freeze`."
    )

    @property
    def ranks_tokens(self) -> bool:
        """Whether the loss treats a token by how it ranks among those of its mini-batch."""
        return self.top_entropy_quantile < 1 or self.policy_loss.loss_mode in COVARIANCE_LOSSES

    @property
    def masks_by_drift(self) -> bool:
        """Whether the off-policy mask compares the current log-probs with the trainer's old ones."""
        return self.off_policy_sequence_mask_delta is not None and self.off_policy_sequence_mask_source == "old"

    @property
    def magnifies_drift(self) -> bool:
        """Whether a tiny difference from the old log-probs can change the gradient by much."""
        return self.masks_by_drift or self.policy_loss.loss_mode == "kl_cov"
