"""One step of the algorithm: generate, score, estimate advantages, update."""

from typing import Any

from torch import Tensor

from trainer.algorithms import correction
from trainer.algorithms.advantages import AdvantageInput, estimate
from trainer.algorithms.kl import KLPenalty
from trainer.experience import Experience, Rollout, scores_of
from trainer.job import Job
from trainer.metrics.step import StepMetrics
from trainer.outputs.dumps import dump_rollouts
from trainer.roles.data_loader import DataLoader
from trainer.roles.worker_groups import Roles
from trainer.step.log_prob_check import Agreement
from trainer.step.nonfinite import Health
from trainer.step.rollouts import Collector
from trainer.step.updates import Updates


class Loop:
    def __init__(self, job: Job, roles: Roles, loader: DataLoader) -> None:
        self.job = job
        self.config = job.config
        self.roles = roles
        self.collector = Collector(job, roles, loader)
        self.agreement = Agreement(job.config, roles)
        self.health = Health(job.config.trainer.max_nonfinite_steps)
        self.updates = Updates(job, roles, self.health)
        self.kl_penalty = KLPenalty(job.config.algorithm)

    def run_step(self, step: int, metrics: StepMetrics) -> list[Rollout]:
        config, algorithm = self.config, self.config.algorithm
        bypass, saving = algorithm.rollout_correction.bypass_mode, config.trainer.skip_unneeded_work
        trains_actor = step >= config.trainer.critic_warmup

        rows, groups, scoring = self.collector.collect(step, metrics)
        if not groups:
            dump_rollouts(config.trainer.rollout_data_dir, step, [], self.job)
            return []
        batch = Experience.of(groups)
        self.agreement.probe_if_needed(groups, step)
        baselines = None
        if algorithm.adv_estimator == "remax":
            baselines = self.collector.start_baselines(rows, groups, step, metrics)
        if config.is_async:  # The step has no more use for the engine.
            self.collector.start_ahead(step + 1, metrics)

        # While the rewards are scored. If nothing reads the old pass before the update, the update supplies it.
        is_read_early = (
            algorithm.use_kl_in_reward or algorithm.rollout_correction.spans_batch or config.replay_mode == "R2"
        )
        has_old = not trains_actor or (not bypass and (is_read_early or not saving))
        if has_old:
            self.updates.old_pass(batch, range(len(groups)), metrics)
        if config.needs_reference:
            if algorithm.use_kl_in_reward or trains_actor or not saving:
                self._reference_pass(batch, metrics)
            else:
                metrics.count_saved("ref", groups)
        if config.needs_critic:
            self._value_pass(batch, metrics)
        with metrics.timer("reward"):
            rollouts = scoring()
        dump_rollouts(config.trainer.rollout_data_dir, step, rollouts, self.job)

        rewards = batch.on_last_tokens(scores_of(rollouts))
        if algorithm.use_kl_in_reward:
            assert batch.ref_log_probs is not None
            old = batch.rollout_log_probs if bypass else batch.trainer_log_probs
            rewards, kl_metrics = self.kl_penalty.apply(rewards, old, batch.ref_log_probs, batch.mask)
            metrics.add_all("actor", kl_metrics)
        if has_old and not bypass:
            batch.kept = correction.kept_tokens(batch.gaps, batch.mask, algorithm.rollout_correction)
        self._estimate_advantages(batch, rewards, baselines() if baselines else None, metrics)

        if config.needs_critic:
            self.updates.update_critic(batch, step, metrics)
        if trains_actor:
            self.updates.update_actor(batch, step, has_old, metrics)
        self.agreement.watch(batch, step)
        metrics.describe(batch, rollouts, rewards, config)
        self.collector.finish_ahead(metrics)
        return rollouts

    def state(self) -> dict[str, Any]:
        """All that one step hands to the next, the models aside. The rate and the draws follow from the step."""
        return {
            "data_position": self.collector.position(),
            "filter_has_kept": self.collector.has_kept,
            "kl_coefficient": self.kl_penalty.coefficient,
            "nonfinite_steps": self.health.bad_steps,
            "rewards": self.roles.tally.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.collector.order.seek(*state["data_position"])
        self.collector.has_kept = state["filter_has_kept"]
        if self.config.algorithm.kl_ctrl.type == "adaptive":
            self.kl_penalty.coefficient = state["kl_coefficient"]
        self.health.bad_steps = state["nonfinite_steps"]
        self.roles.tally.restore(state["rewards"])

    def _reference_pass(self, batch: Experience, metrics: StepMetrics) -> None:
        with metrics.timer("ref"):
            result = self.roles.ref.infer(batch.groups)
        batch.ref_log_probs = batch.join(output.log_probs for output in result.outputs)
        metrics.count("perf/computed_tokens", result.tokens)

    def _value_pass(self, batch: Experience, metrics: StepMetrics) -> None:
        with metrics.timer("values"):
            result = self.roles.critic.infer(batch.groups)
        batch.values = batch.join(output.values for output in result.outputs)
        metrics.count("perf/computed_tokens", result.tokens)

    def _estimate_advantages(
        self, batch: Experience, rewards: Tensor, baselines: Tensor | None, metrics: StepMetrics
    ) -> None:
        with metrics.timer("adv"):
            values = None if batch.values is None else batch.values.double()
            inputs = AdvantageInput(rewards, batch.kept, batch.group_size, values, baselines)
            batch.advantages, batch.returns = (tensor.float() for tensor in estimate(inputs, self.config.algorithm))
