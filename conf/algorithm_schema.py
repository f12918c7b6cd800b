"""The keys under `algorithm`, and the names that a formula can be chosen by. docs/algorithms.md has the formulas."""

from dataclasses import dataclass

from conf.frozen import Section
from conf.setting import section, setting

ESTIMATORS = ("grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax", "gae")
POLICY_LOSSES = ("vanilla", "gspo", "cispo", "sapo", "bypass_mode")
AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
KL_ESTIMATORS = tuple(
    name + suffix for suffix in ("", "+") for name in ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")
)

# A number, or text such as `0.5_2`; conf/thresholds.py reads it.
Threshold = int | float | str | None


@dataclass
class KLControlConfig(Section):
    type: str = setting("fixed", "Whether the coefficient follows the observed KL.", choices=("fixed", "adaptive"))
    kl_coef: float = setting(0.001, "The coefficient of KL in reward, or where it starts.", at_least=0)
    target_kl: float = setting(0.1, "The KL that `adaptive` steers towards.", above=0)
    horizon: int = setting(10000, "Responses over which it moves the coefficient by at most a fifth.", at_least=1)


@dataclass
class FilterGroupsConfig(Section):
    enable: bool = setting(False, "Discard groups whose responses all tie, and draw more prompts.")
    metric: str | None = setting("reward", "What must not tie: `reward`, or a number that the reward returns.")
    max_num_gen_batches: int = setting(10, "Rounds of generation a step. Not positive: until 10 in a row keep nothing.")


@dataclass
class RolloutCorrectionConfig(Section):
    rollout_is: str | None = setting(None, "Weigh the loss by trainer over engine.", choices=("token", "sequence"))
    rollout_is_threshold: Threshold = setting(2.0, "A cap on the weight, or `lo_hi`, outside which it is zero.")
    rollout_is_batch_normalize: bool = setting(False, "Scale the weights to mean 1.")
    rollout_rs: str | None = setting(None, "Rejection modes, separated by commas.")
    rollout_rs_threshold: Threshold = setting(None, "Their bounds: one for all, or one each.")
    bypass_mode: bool = setting(False, "Take the engine's log-probs as the old policy's.")
    loss_type: str = setting("ppo_clip", "The loss under `bypass_mode`.", choices=("ppo_clip", "reinforce"))

    @property
    def corrects(self) -> bool:
        return bool(self.rollout_is or self.rollout_rs)

    @property
    def uses_reinforce(self) -> bool:
        return self.bypass_mode and self.loss_type == "reinforce"

    @property
    def weighs_loss(self) -> bool:
        """Whether IS weights multiply the loss. Under `bypass_mode`, a clipped loss has that ratio in it already."""
        return bool(self.rollout_is) and (self.uses_reinforce or not self.bypass_mode)

    @property
    def spans_batch(self) -> bool:
        """Whether one response's mismatch can change another's loss, through the advantages or the weights' mean."""
        return bool(self.rollout_rs or (self.rollout_is and self.rollout_is_batch_normalize))


@dataclass
class AlgorithmConfig(Section):
    adv_estimator: str = setting("grpo", "How rewards become advantages.", choices=ESTIMATORS, or_import_path=True)
    norm_adv_by_std_in_grpo: bool = setting(True, "Divide GRPO's advantages by the group's deviation.")
    std_epsilon: float = setting(1e-6, "Added to that deviation.", above=0)
    gamma: float = setting(1.0, "The discount of `gae` and `reinforce_plus_plus`.", at_least=0, at_most=1)
    lam: float = setting(1.0, "The lambda of `gae`.", at_least=0, at_most=1)
    use_kl_in_reward: bool = setting(False, "Subtract KL against the reference from each token's reward.")
    kl_penalty: str = setting("kl", "Its estimator.", choices=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = section(KLControlConfig)
    filter_groups: FilterGroupsConfig = section(FilterGroupsConfig)
    rollout_correction: RolloutCorrectionConfig = section(RolloutCorrectionConfig)
