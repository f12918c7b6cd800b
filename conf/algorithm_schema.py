"""The keys under `algorithm`, and the names of built-in estimators and losses. See docs/algorithms.md for formulas."""

from dataclasses import dataclass
from typing import Any

from conf.frozen import Section
from conf.setting import section, setting
from conf.sft_schema import SFTConfig

ESTIMATORS = (
    *("grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax", "gae"),
    *("gdpo", "grpo_passk", "opo", "gpg", "grpo_vectorized", "rloo_vectorized"),
)
WHITENED_ESTIMATORS = ("reinforce_plus_plus", "reinforce_plus_plus_baseline", "gae", "gdpo")
COVARIANCE_LOSSES = ("clip_cov", "kl_cov")
POLICY_LOSSES = (
    *("vanilla", "gspo", "cispo", "sapo", "bypass_mode"),
    *("geo_mean", "dppo_tv", "dppo_kl", "gpg", *COVARIANCE_LOSSES),
)
# Estimators get the overlong penalty under this name, beside the rewards' scores.
OVERLONG_REWARD = "overlong_reward"
AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
KL_ESTIMATORS = tuple(
    name + suffix for suffix in ("", "+") for name in ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")
)

# A threshold is a number, or a range written as text, such as `0.5_2`. conf/thresholds.py parses it.
Threshold = int | float | str | None


@dataclass
class KLControlConfig(Section):
    type: str = setting(
        "fixed",
        "Whether the coefficient of the KL penalty in the reward is fixed, or adapts to the observed KL.",
        choices=("fixed", "adaptive"),
    )
    kl_coef: float = setting(
        0.001, "Coefficient of the KL penalty in the reward. With `type=adaptive`, its initial value.", at_least=0
    )
    target_kl: float = setting(0.1, "The KL that the adaptive controller steers towards.", above=0)
    horizon: int = setting(
        10000,
        "Number of responses over which the adaptive controller changes the KL coefficient by at most 20%.",
        at_least=1,
    )


@dataclass
class FilterGroupsConfig(Section):
    enable: bool = setting(
        False, "Dynamic sampling: discard groups whose responses all have the same score, and draw more prompts."
    )
    metric: str | None = setting(
        "reward",
        "The value that must vary within a group for it to be kept: `score` (before the overlong penalty); `reward`, "
        "`seq_reward` or `seq_final_reward` (after it); or the name of a reward, or of a number that one returns.",
    )
    max_num_gen_batches: int = setting(
        10,
        "Maximum rounds of generation per step. With 0 or less, a step goes on until 10 rounds in a row keep no group.",
    )


@dataclass
class RolloutCorrectionConfig(Section):
    rollout_is: str | None = setting(
        None,
        "Weight the loss by the ratio of the trainer's probability to the engine's (importance sampling): each "
        "token's, or their product (`sequence`) or geometric mean over the response. Null turns it off.",
        choices=("token", "sequence", "geometric"),
    )
    rollout_is_threshold: Threshold = setting(
        2.0,
        "Upper limit of the importance weights. With a range `lo_hi`, weights outside the range become zero; `lo` may "
        "be 0.",
    )
    rollout_is_batch_normalize: bool = setting(False, "Normalize the importance weights to a mean of 1.")
    rollout_rs: str | None = setting(
        None, "Rejection sampling modes, separated by commas. Null turns rejection sampling off."
    )
    rollout_rs_threshold: Threshold = setting(
        None, "Thresholds for rejection sampling: one for all modes of `rollout_rs`, or one for each."
    )
    bypass_mode: bool = setting(
        False, "Use the engine's log-probs as the old log-probs, instead of recomputing them in the trainer."
    )
    loss_type: str = setting(
        "ppo_clip", "The policy loss used when `bypass_mode` is on.", choices=("ppo_clip", "reinforce")
    )

    @property
    def corrects(self) -> bool:
        """Whether importance sampling or rejection sampling is on."""
        return bool(self.rollout_is or self.rollout_rs)

    @property
    def uses_reinforce(self) -> bool:
        return self.bypass_mode and self.loss_type == "reinforce"

    @property
    def applies_is_weights(self) -> bool:
        """Whether importance weights multiply the loss.

        Under `bypass_mode` a clipped loss already contains that ratio, so it is not weighted again.
        """
        return bool(self.rollout_is) and (self.uses_reinforce or not self.bypass_mode)

    @property
    def spans_batch(self) -> bool:
        """Whether one response's train-inference mismatch can change another response's loss.

        It can do so through the advantages, or through the mean of the importance weights.
        """
        return bool(self.rollout_rs or (self.rollout_is and self.rollout_is_batch_normalize))


@dataclass
class AlgorithmConfig(Section):
    adv_estimator: str = setting("grpo", "The advantage estimator.", choices=ESTIMATORS, or_import_path=True)
    adv_estimator_kwargs: dict[str, Any] = setting({}, "Keyword arguments for an estimator of your own.")
    norm_adv_by_std_in_grpo: bool = setting(
        True, "Divide GRPO's advantages by the standard deviation of the group's rewards."
    )
    scale_rewards: str | None = setting(
        None,
        "Divide the advantages of `grpo` or `rloo` by the standard deviation of the rewards in the group, or in the "
        "step's whole batch. With null, `grpo` uses the group's and `rloo` does not divide.",
        choices=("group", "batch"),
    )
    std_epsilon: float = setting(
        1e-6, "Added to a group's standard deviation before the advantages are divided by it.", above=0
    )
    normalize_advantages: bool = setting(
        False, "Whiten the advantages over the step's batch, after an estimator that does not do so itself."
    )
    whiten_over: str = setting(
        "tokens",
        "Whether whitening takes its mean and variance over all tokens, or over each response's mean advantage.",
        choices=("tokens", "responses"),
    )
    gdpo_reward_keys: list[str] | None = setting(
        None,
        "What `gdpo` normalizes one by one: names of rewards, or of numbers that they return. Default: each reward.",
    )
    gdpo_reward_weights: list[float] | None = setting(
        None, "The weight of each of `gdpo_reward_keys`. Default: 1 for each; without those keys, `reward.weights`."
    )
    mask_truncated_completions: bool = setting(
        False, "Leave responses that a length limit cut out of the loss. Their scores still count in the advantages."
    )
    gamma: float = setting(
        1.0, "Discount factor of the `gae` and `reinforce_plus_plus` estimators.", at_least=0, at_most=1
    )
    lam: float = setting(1.0, "Lambda of the `gae` estimator.", at_least=0, at_most=1)
    use_kl_in_reward: bool = setting(
        False, "Subtract a KL penalty against the reference model from each token's reward."
    )
    kl_penalty: str = setting("kl", "The KL estimator for the penalty of `use_kl_in_reward`.", choices=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = section(KLControlConfig)
    filter_groups: FilterGroupsConfig = section(FilterGroupsConfig)
    rollout_correction: RolloutCorrectionConfig = section(RolloutCorrectionConfig)
    sft: SFTConfig = section(SFTConfig)
