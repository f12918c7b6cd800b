"""The keys under `distillation`. docs/distillation.md has the formulas."""

from dataclasses import dataclass
from typing import Any

from conf.frozen import Section
from conf.layout_schema import FSDPConfig, LogProbConfig
from conf.setting import section, setting

TEACHER = "teacher"  # The role's name.
TEACHERS_KEY, LOSS_KEY = "distillation.teacher_models", "distillation.distillation_loss"
SAMPLED_TOKEN_LOSSES = ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")
TOP_K_LOSSES = ("forward_kl_topk", "jsd_topk")


@dataclass
class DistillationLossConfig(Section):
    loss_mode: str = setting(
        "k3",
        "A KL estimator on the sampled token, a divergence over the teacher's top k, or `jsd` over the whole "
        "vocabulary.",
        choices=(*SAMPLED_TOKEN_LOSSES, *TOP_K_LOSSES, "jsd"),
    )
    topk: int = setting(32, "How many of the teacher's likeliest tokens the top-k losses compare.", at_least=1)
    jsd_beta: float = setting(
        0.5,
        "The teacher's weight in the mixture of `jsd` and `jsd_topk`. 0 gives the forward KL, and 1 the reverse KL.",
        at_least=0,
        at_most=1,
    )
    use_task_rewards: bool = setting(True, "Keep the RL loss, with its entropy and KL terms, beside distillation.")
    distillation_loss_coef: float = setting(
        1.0, "Weight of the distillation loss beside the RL loss. Without task rewards it is 1.", at_least=0
    )
    use_policy_gradient: bool = setting(
        False, "Use each token's negated loss as its advantage in a policy loss, instead of differentiating it."
    )
    policy_loss_mode: str = setting(
        "vanilla", "The policy loss under `use_policy_gradient`.", choices=("vanilla", "cispo")
    )
    clip_ratio: float = setting(
        0.2, "The value used for `clip_ratio_low` or `clip_ratio_high` when that key is null.", at_least=0
    )
    clip_ratio_low: float | None = setting(0.2, "The lower clip range under `use_policy_gradient`.", at_least=0)
    clip_ratio_high: float | None = setting(0.2, "The upper clip range under `use_policy_gradient`.", at_least=0)
    loss_max_clamp: float | None = setting(None, "Each token's loss is clamped to plus or minus this value.", above=0)
    log_prob_min_clamp: float | None = setting(None, "A floor on both models' log-probs in `forward_kl_topk`.", below=0)

    @property
    def compares_distributions(self) -> bool:
        """Whether the loss reads more of the teacher than the sampled token's log-prob."""
        return self.loss_mode not in SAMPLED_TOKEN_LOSSES

    @property
    def kept_tokens(self) -> int | None:
        """The k of a top-k loss, and otherwise None."""
        return self.topk if self.loss_mode in TOP_K_LOSSES else None


@dataclass
class DistillationConfig(LogProbConfig):
    enabled: bool = setting(False, "Train the actor to match a frozen teacher on the actor's own responses.")
    teacher_models: dict[str, Any] = setting(
        {},
        "`NAME.model_path` is a teacher's folder or hub id; verl calls a single one `teacher_model`. Each of several "
        "also has a `NAME.key`.",
    )
    teacher_key: str = setting(
        "data_source", "With several teachers, a row goes to the one whose `key` equals this column."
    )
    teacher_temperature: float = setting(
        1.0, "The teacher's logits are divided by this, as the student's are by `rollout.temperature`.", above=0
    )
    advantage_coef: float | None = setting(
        None,
        "slime's rule, in place of the distillation loss: this times the old log-prob minus the teacher's is "
        "subtracted from each token's advantage.",
        at_least=0,
    )
    on_policy_prob: float = setting(
        1.0,
        "The chance that a step distils on the actor's own responses. The other steps distil on the rows' replies.",
        at_least=0,
        at_most=1,
    )
    sft_coef: float = setting(
        0.0, "Weight of the replies' cross-entropy, in the steps that distil on them.", at_least=0
    )
    distillation_loss: DistillationLossConfig = section(DistillationLossConfig)
    fsdp_config: FSDPConfig = section(FSDPConfig)

    @property
    def teachers(self) -> dict[str, dict[str, Any]]:
        """Each teacher's settings, by its name. An entry that verl's defaults leave empty is left out."""
        entries = {str(name): entry for name, entry in self.teacher_models.items() if isinstance(entry, dict)}
        return {name: own for name, own in entries.items() if own.get("model_path") or own.get("key") is not None}

    @property
    def paths(self) -> dict[str, str]:
        """Each teacher's folder or hub id, by its name."""
        return {name: str(own["model_path"]) for name, own in self.teachers.items() if own.get("model_path")}

    @property
    def routes(self) -> dict[str, str]:
        """The name of the teacher for each value of the column `teacher_key`."""
        return {str(own["key"]): name for name, own in self.teachers.items() if own.get("key") is not None}
