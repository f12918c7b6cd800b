"""Decides from the config which passes a step needs."""

from dataclasses import dataclass
from typing import Self

from conf.schema import Config
from trainer.algorithms import losses


@dataclass(frozen=True)
class StepPlan:
    """The optional stages of `PPOStep.train` that are switched on."""

    is_async: bool
    computes_baselines: bool
    # If this is False, the update's own forward pass supplies the old log-probs wherever it can.
    recomputes_old_log_probs: bool
    records_routes: bool
    computes_ref_log_probs: bool
    skips_ref_log_probs: bool  # There is a reference, but nothing reads it in this step.
    uses_critic: bool
    applies_kl_penalty: bool
    applies_rejection: bool  # Under `bypass_mode` the objective rejects tokens instead.
    updates_actor: bool
    skips_zero_advantage_groups: bool

    @classmethod
    def from_config(cls, config: Config, updates_actor: bool) -> Self:
        """Builds the plan of a normal step, or if not `updates_actor`, of a step of the critic's warm-up."""
        algorithm, actor = config.algorithm, config.actor_rollout_ref.actor
        correction, may_skip = algorithm.rollout_correction, config.trainer.skip_unneeded_work
        records_routes = config.replay_mode == "R2"
        reads_old_before_update = algorithm.use_kl_in_reward or correction.spans_batch or records_routes
        needs_old_pass = not correction.bypass_mode and (reads_old_before_update or not may_skip)
        needs_old_pass |= actor.ranks_tokens  # The engine reports no entropy, so this holds under bypass mode too.
        reads_ref = algorithm.use_kl_in_reward or updates_actor or not may_skip
        is_built_in_loss = actor.policy_loss.loss_mode in losses.BUILT_IN
        return cls(
            is_async=config.is_async,
            computes_baselines=algorithm.adv_estimator == "remax",
            recomputes_old_log_probs=needs_old_pass or not updates_actor,
            records_routes=records_routes,
            computes_ref_log_probs=config.needs_reference and reads_ref,
            skips_ref_log_probs=config.needs_reference and not reads_ref,
            uses_critic=config.needs_critic,
            applies_kl_penalty=algorithm.use_kl_in_reward,
            applies_rejection=bool(correction.rollout_rs) and not correction.bypass_mode,
            updates_actor=updates_actor,
            # Only then is such a group's gradient exactly zero.
            skips_zero_advantage_groups=may_skip
            and is_built_in_loss
            and not (actor.entropy_coeff or actor.use_kl_loss or config.distills),
        )
