"""The student's loss on a mini-batch: the distillation term, with or without the RL loss."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from conf.actor_schema import ActorConfig, PolicyLossConfig
from conf.distillation_schema import DistillationConfig
from trainer.algorithms.divergences import compare
from trainer.algorithms.kl import estimate_kl
from trainer.algorithms.objective import PerResponseObjective, PolicyObjective, padded_like
from trainer.algorithms.padding import Ragged
from workers.batch import TokenLogProbs
from workers.models.distributions import TeacherHeads, TeacherTarget, TokenDivergences, compare_with_teachers
from workers.models.log_probs import LogProbSettings
from workers.models.packing import PackedBatch

PREFIX = "distillation/"
StudentOutput = TokenLogProbs | TokenDivergences


def token_losses(config: DistillationConfig, output: StudentOutput, teacher_log_probs: Tensor) -> Tensor:
    """Returns each token's distillation loss, before `loss_max_clamp`."""
    if isinstance(output, TokenDivergences):
        return output.divergence
    estimator = config.distillation_loss.loss_mode if config.advantage_coef is None else "k1"
    return estimate_kl(output.log_probs, teacher_log_probs, estimator)


@dataclass(frozen=True)
class DistillationObjective(PerResponseObjective):
    """Adds a teacher to the objective that the step would have had without one."""

    config: DistillationConfig
    policy: PolicyObjective
    teacher_log_probs: Ragged

    def select(self, responses: Sequence[int]) -> Self:
        return replace(super().select(responses), policy=self.policy.select(responses))

    def __call__(self, output: StudentOutput) -> tuple[Tensor, dict[str, Tensor]]:
        config, policy, normalizer = self.config.distillation_loss, self.policy, self.policy.normalizer
        scored, mode = TokenLogProbs(output.log_probs, output.entropy), policy.config.loss_agg_mode
        mask, teacher = (padded_like(arrays, output.log_probs) for arrays in (policy.mask, self.teacher_log_probs))
        losses = token_losses(self.config, output, teacher)
        reported = {"abs_loss": losses.abs(), "reverse_kl": output.log_probs - teacher}
        if isinstance(output, TokenDivergences) and config.kept_tokens:
            reported |= {name: getattr(output, name) for name in ("student_mass", "teacher_mass", "overlap_ratio")}
        own = {name: normalizer.mean_term(values, mask) for name, values in reported.items()}
        if config.loss_max_clamp:
            losses = losses.clamp(-config.loss_max_clamp, config.loss_max_clamp)
        accepted, is_weights = self._rollout_correction(output.log_probs.detach(), mask)
        own["loss"] = normalizer.loss_term(is_weights * losses, accepted, mode)

        if (coefficient := self.config.advantage_coef) is not None:
            task = padded_like(policy.advantages, teacher) if config.use_task_rewards else torch.zeros_like(teacher)
            loss, metrics = policy.on_advantages(scored, task - coefficient * (policy.old(output.log_probs) - teacher))
        else:
            if config.use_policy_gradient:
                own["loss"], clipping = self._policy_gradient().on_advantages(scored, -losses.detach())
                own |= {name: clipping[name] for name in ("pg_clipfrac", "ppo_kl")}
            loss, metrics = own["loss"], {}
            if config.use_task_rewards:
                task_loss, metrics = policy(scored)
                loss = task_loss + config.distillation_loss_coef * loss
        return loss, metrics | {PREFIX + name: value for name, value in own.items()}

    def _rollout_correction(self, log_probs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | float]:
        """Returns the mask and the IS weights of the loss that is differentiated directly."""
        policy = self.policy
        # Like REINFORCE, this loss has no ratio in it that would stand in for the weights under `bypass_mode`.
        if (correction := policy.correction) and correction.bypass_mode and not correction.uses_reinforce:
            weighting = replace(correction, loss_type="reinforce", rollout_is=correction.rollout_is or "token")
            policy = replace(policy, correction=weighting)
        return policy.rollout_correction(log_probs, mask)

    def _policy_gradient(self) -> PolicyObjective:
        """Returns the objective with distillation's own policy loss. Rollout correction stays as the RL loss has it."""
        config = self.config.distillation_loss
        settings = ActorConfig(
            policy_loss=PolicyLossConfig(config.policy_loss_mode),
            loss_agg_mode=self.policy.config.loss_agg_mode,
            clip_ratio=config.clip_ratio,
            clip_ratio_low=config.clip_ratio_low,
            clip_ratio_high=config.clip_ratio_high,
        )
        return replace(self.policy, config=settings)


@dataclass(frozen=True)
class DistributionObjective(DistillationObjective):
    """The objective of the top-k and full-vocabulary losses. It is also the model's `Head`, since it needs logits."""

    targets: list[TeacherTarget]
    heads: TeacherHeads

    def apply_head(
        self, head: Tensor, hidden: Tensor, packed: PackedBatch, settings: LogProbSettings
    ) -> TokenDivergences:
        divergence = functools.partial(compare, self.config.distillation_loss)
        return compare_with_teachers(head, hidden, packed, settings, self.targets, self.heads, divergence)


@dataclass(frozen=True)
class ReplyObjective(DistributionObjective):
    """The objective of an off-policy step: the divergence on the rows' replies, plus `sft_coef` times their NLL."""

    def apply_head(
        self, head: Tensor, hidden: Tensor, packed: PackedBatch, settings: LogProbSettings
    ) -> TokenDivergences:
        divergence = functools.partial(compare, self.config.distillation_loss)
        return compare_with_teachers(
            head, hidden, packed, settings, self.targets, self.heads, divergence, tempers_log_probs=False
        )

    def __call__(self, output: StudentOutput) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metrics = super().__call__(output)
        del metrics[f"{PREFIX}reverse_kl"]  # It estimates that divergence only on the student's own samples.
        policy, mask = self.policy, padded_like(self.policy.mask, output.log_probs)
        cross_entropy = policy.normalizer.loss_term(-output.log_probs, mask, policy.config.loss_agg_mode)
        return loss + self.config.sft_coef * cross_entropy, metrics | {f"{PREFIX}sft_loss": cross_entropy}
