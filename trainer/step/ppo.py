"""One step of GRPO, PPO and their relatives: generate, score, estimate advantages, update."""

from pathlib import Path
from typing import Any

from conf.algorithm_schema import OVERLONG_REWARD
from trainer.algorithms.kl import KLController
from trainer.checkpoints.store import Checkpoint
from trainer.experience import Rollout, groups_of, samples_of
from trainer.job import Job
from trainer.metrics.batch import batch_metrics, length_metrics
from trainer.metrics.episodes import turn_metrics
from trainer.metrics.flops import FlopCount
from trainer.metrics.step import StepMetrics
from trainer.outputs.dumps import RolloutDump
from trainer.roles.reference_sync import ReferenceSync
from trainer.roles.worker_groups import Roles
from trainer.step.actor_update import ActorUpdate
from trainer.step.advantages import (
    apply_kl_penalty,
    apply_rejection,
    check_gdpo_keys,
    compute_advantages,
    mask_truncated,
)
from trainer.step.critic_update import CriticUpdate
from trainer.step.distillation import StudentStep
from trainer.step.inference import compute_old_log_probs, compute_ref_log_probs, compute_values
from trainer.step.log_prob_check import LogProbCheck
from trainer.step.nonfinite import NonFiniteGuard
from trainer.step.optimizer_step import OptimizerStep
from trainer.step.rollouts import RolloutCollector
from trainer.step.step_plan import StepPlan
from trainer.step.validation import ValidationResult, Validator


class PPOStep:
    """The `Step` of all policy-gradient algorithms. `train` is the algorithm; the constructor wires up its stages."""

    def __init__(self, job: Job, roles: Roles, log_prob_check: LogProbCheck | None = None) -> None:
        """Builds the stages. All attempts at a run share `log_prob_check`, so a restart does not repeat its check."""
        config, actor = job.config, job.config.actor_rollout_ref.actor
        self.roles, self.algorithm_config, self.data = roles, config.algorithm, config.data
        self.plan = StepPlan.from_config(config, updates_actor=True)
        self.warmup_plan = StepPlan.from_config(config, updates_actor=False)
        self.critic_warmup = config.trainer.critic_warmup
        self.logs_mismatch = config.actor_rollout_ref.rollout.calculate_log_probs
        self.collector = RolloutCollector.from_job(job, roles)
        self.validator = Validator.from_job(job, roles)
        self.dump = RolloutDump(config.trainer.rollout_data_dir, job.encoder, self.logs_mismatch)
        self.log_prob_check = log_prob_check or LogProbCheck.from_config(config)
        self.kl_controller = KLController(config.algorithm.kl_ctrl, config.algorithm.kl_penalty)
        self.reward_weights = {reward.label: reward.weight for reward in job.rewards}
        if config.reward.reward_kwargs.overlong_buffer_cfg.enable:
            self.reward_weights[OVERLONG_REWARD] = 1.0
        self.guard = NonFiniteGuard(config.trainer.max_nonfinite_steps)
        length_scale = actor.loss_scale_factor or config.data.max_response_length
        optimizer_steps = {
            role: OptimizerStep(role, workers, FlopCount(job.models[role]), self.guard)
            for role, workers in roles.trained.items()
        }
        self.student = None
        if config.distills:
            self.student = StudentStep(optimizer_steps["actor"], roles.teacher, config.distillation)
        self.update_actor = ActorUpdate(
            self.student or optimizer_steps["actor"],
            actor,
            config.algorithm.rollout_correction,
            length_scale,
            job.total_steps,
            config.trainer.seed,
        )
        if config.needs_critic:
            self.update_critic = CriticUpdate(
                optimizer_steps["critic"], config.critic, actor, length_scale, job.total_steps, config.trainer.seed
            )
        moves_reference = config.needs_reference and config.actor_rollout_ref.ref.sync_ref_model
        self.sync_reference = ReferenceSync(job, roles.ref) if moves_reference else None

    def run(self, step: int, metrics: StepMetrics) -> list[Rollout]:
        """Trains, and then moves the reference if that is due, even after a step that had nothing to train on."""
        rollouts = self.train(step, metrics)
        if self.sync_reference and self.sync_reference.is_due(step):
            with metrics.timer("ref"):
                self.sync_reference()
        return rollouts

    def train(self, step: int, metrics: StepMetrics) -> list[Rollout]:
        """Trains on one batch, and returns its rollouts. The numbers are the stages of docs/architecture.md."""
        roles, config = self.roles, self.algorithm_config
        plan = self.plan if step >= self.critic_warmup else self.warmup_plan

        # 1 to 4: load prompts, sync the weights, generate, and start scoring in the background.
        rollouts, wait_for_rewards = self.collector.collect(step, metrics)
        if not rollouts:  # No group is complete and kept, or every row was bad.
            wait_for_rewards()
            self.dump.write(step, [])
            return []
        self.log_prob_check.before_first_update(roles, rollouts, step)
        if plan.computes_baselines:
            wait_for_baselines = self.collector.submit_baselines(rollouts, step, metrics)
        if plan.is_async:
            self.collector.submit_next_rollout(step + 1, metrics)

        # 5: forward passes.
        if plan.recomputes_old_log_probs:
            compute_old_log_probs(roles.actor, rollouts, metrics, plan.records_routes)
        if plan.computes_ref_log_probs:
            compute_ref_log_probs(roles.ref, rollouts, metrics)
        elif plan.skips_ref_log_probs:
            metrics.count_saved_tokens("ref", groups_of(rollouts))
        if plan.uses_critic:
            compute_values(roles.critic, rollouts, metrics)
        if self.student and plan.updates_actor:
            self.student.run_teachers(rollouts, metrics)

        # 6: advantages.
        wait_for_rewards()
        if plan.computes_baselines:
            wait_for_baselines()
        self.dump.write(step, rollouts)
        metrics.add_all(length_metrics(rollouts, self.data))
        metrics.add_all(turn_metrics([sample.response for sample in samples_of(rollouts)]))
        scored = [rollout.without_left_out() for rollout in rollouts]
        if not samples_of(scored):  # Even on a zero gradient, the optimizer's momentum would move the weights.
            metrics.add("actor/grad_norm", 0.0)
            self.collector.wait_for_next_rollout(metrics)
            return rollouts
        if plan.applies_kl_penalty:
            apply_kl_penalty(scored, self.kl_controller, config.rollout_correction, metrics)
        if plan.applies_rejection:
            apply_rejection(scored, config.rollout_correction)
        check_gdpo_keys(config, [*self.reward_weights, *roles.reward.aggregator.detail_names])
        with metrics.timer("adv"):
            compute_advantages(rollouts, config, plan.uses_critic, self.reward_weights)
        if config.mask_truncated_completions:
            mask_truncated(scored, step)

        # 7: updates.
        if plan.uses_critic:
            self.update_critic(scored, step, metrics)
        if plan.updates_actor:
            self.update_actor(scored, step, plan, metrics)
        if self.student:
            self.student.finish(metrics)

        # 8: checks and metrics.
        self.log_prob_check.after_update(scored, step)
        correction = config.rollout_correction if self.logs_mismatch else None
        metrics.add_all(batch_metrics(samples_of(scored), correction, plan.uses_critic))
        self.collector.wait_for_next_rollout(metrics)
        return rollouts

    def check_health(self, step: int) -> None:
        self.guard.check(step)

    def validate(self, step: int, metrics: StepMetrics) -> ValidationResult:
        self.collector.interrupt()
        return self.validator.validate(step, metrics)

    def state_dict(self) -> dict[str, Any]:
        # The learning rate and the sampling seeds follow from the step's number.
        return {
            **self.collector.state_dict(),
            "kl_coefficient": self.kl_controller.coefficient,
            "nonfinite_steps": self.guard.bad_steps,
            "log_prob_check": self.log_prob_check.state_dict(),
            "rewards": self.roles.reward.aggregator.state_dict(),
        }

    def save(self, folder: Path, step: int) -> None:
        self.collector.save(folder)

    def load(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.description["loop"]
        if self.algorithm_config.kl_ctrl.type == "adaptive":
            self.kl_controller.coefficient = state["kl_coefficient"]
        self.guard.bad_steps = state["nonfinite_steps"]
        self.log_prob_check.load_state_dict(state.get("log_prob_check", {}))  # Format 1 has none.
        self.roles.reward.aggregator.load_state_dict(state["rewards"])
        self.collector.load_state_dict(state)
        self.collector.load(checkpoint.folder, checkpoint.step + 1)
