"""A step's optimizer updates, mini-batch by mini-batch, leaving out the passes that cannot change a weight."""

import itertools
from collections.abc import Sequence

from trainer.algorithms import correction, losses
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.objective import PendingWeights, PolicyObjective, ValueObjective
from trainer.algorithms.schedule import learning_rate
from trainer.experience import Experience
from trainer.job import Job
from trainer.metrics.flops import FlopCount
from trainer.metrics.step import StepMetrics
from trainer.roles.model_group import UpdateResult
from trainer.roles.worker_groups import Roles
from trainer.step.nonfinite import Health
from workers.batch import Output

# What the policy objective would report for groups whose advantages are all zero.
_OF_SKIPPED_GROUPS = dict.fromkeys(("pg_loss", "pg_clipfrac", "pg_clipfrac_lower", "ppo_kl"), 0.0)


class Updates:
    def __init__(self, job: Job, roles: Roles, health: Health) -> None:
        self.roles = roles
        self.health = health
        self.config = job.config
        self.total_steps = job.total_steps
        self.layers = job.pretrained.config.text_config.num_hidden_layers
        self.flops = {role: FlopCount(model) for role, model in job.models.items()}
        self.actor = job.config.actor_rollout_ref.actor
        self.correction = job.config.algorithm.rollout_correction

    def old_pass(self, batch: Experience, groups: Sequence[int], metrics: StepMetrics) -> None:
        with metrics.timer("old_log_prob"):
            if not groups:
                return
            if self.config.replay_mode == "R2":  # Then it is always of all groups.
                result, batch.groups = self.roles.actor.infer_and_record_routes(batch.groups, self.layers)
            else:
                result = self.roles.actor.infer([batch.groups[index] for index in groups])
            batch.observe(groups, result.outputs)
            metrics.count("perf/computed_tokens", result.tokens)

    def update_critic(self, batch: Experience, step: int, metrics: StepMetrics) -> None:
        critic, actor = self.config.critic, self.actor
        lr = learning_rate(critic.optim, step, self.total_steps)
        mode = critic.loss_agg_mode or actor.loss_agg_mode
        mini_batches = batch.mini_batches(critic.ppo_mini_batch_size or actor.ppo_mini_batch_size)
        with metrics.timer("update_critic"):
            for groups in mini_batches * (critic.ppo_epochs or actor.ppo_epochs):
                mini = batch.select(groups)
                assert mini.values is not None
                totals = self._totals(mini)
                objective = ValueObjective(critic.cliprange_value, mode, totals, mini.kept, mini.values, mini.returns)
                self._record("critic", self.roles.critic.update(mini.groups, objective, lr), {"lr": lr}, metrics)

    def update_actor(self, batch: Experience, step: int, has_old: bool, metrics: StepMetrics) -> None:
        """Without `has_old`, also fills in the batch's trainer log-probs, with as few extra passes as can be."""
        bypass = self.correction.bypass_mode
        mini_batches = batch.mini_batches(self.actor.ppo_mini_batch_size)
        needed = [self._groups_with_gradient(batch, groups) for groups in mini_batches]
        # The first update still runs on the old weights, so its own forward is the old pass of its groups.
        # Under bypass only metrics read that pass, and each mini-batch's first forward serves.
        observing = 0 if has_old else len(mini_batches) if bypass else 1
        if not has_old:
            observed = set(itertools.chain(*needed[:observing]))
            self.old_pass(batch, [index for index in range(len(batch.groups)) if index not in observed], metrics)
            if not bypass:
                metrics.count_saved("old_pass", (batch.groups[index] for index in observed))

        lr = learning_rate(self.actor.optim, step, self.total_steps)
        constants = {"lr": lr, **({"kl_coef": self.actor.kl_loss_coef} if self.actor.use_kl_loss else {})}
        with metrics.timer("update_actor"):
            for number, (groups, computed) in enumerate(
                [*zip(mini_batches, needed, strict=True)] * self.actor.ppo_epochs
            ):
                if number == observing and self.correction.rollout_is and not bypass:  # All old log-probs are in.
                    batch.weights = correction.importance_weights(batch.gaps, batch.mask, self.correction).float()
                mini = batch.select(computed)
                objective = self._objective(batch.select(groups), mini, is_own_old=number < observing, metrics=metrics)
                result = self.roles.actor.update(mini.groups, objective, lr)
                if number < observing:
                    batch.observe(computed, result.outputs)
                self._record("actor", result, {**_OF_SKIPPED_GROUPS, **constants}, metrics)
                metrics.count_saved("zero_advantage", (batch.groups[index] for index in {*groups} - {*computed}))

    def _groups_with_gradient(self, batch: Experience, groups: range) -> list[int]:
        actor = self.actor
        only_advantages_matter = (
            actor.policy_loss.loss_mode in losses.BUILT_IN and not actor.entropy_coeff and not actor.use_kl_loss
        )
        if not (self.config.trainer.skip_unneeded_work and only_advantages_matter):
            return list(groups)
        has_advantage = batch.advantages.view(len(batch.groups), -1).any(dim=1)
        return [index for index in groups if has_advantage[index]]

    def _objective(
        self, whole: Experience, mini: Experience, is_own_old: bool, metrics: StepMetrics
    ) -> PolicyObjective:
        """`mini` is the part of the mini-batch `whole` that is computed."""
        shared = (self.actor, self._totals(whole), mini.kept, mini.advantages)
        if self.correction.bypass_mode:
            return PolicyObjective(
                *shared,
                mini.rollout_log_probs,
                mini.ref_log_probs,
                bypass=self.correction,
                bypass_normaliser=self._bypass_normaliser(whole, metrics),
            )
        if is_own_old:
            pending = PendingWeights(self.correction, mini.rollout_log_probs) if self.correction.rollout_is else None
            return PolicyObjective(*shared, None, mini.ref_log_probs, pending)
        return PolicyObjective(*shared, mini.trainer_log_probs, mini.ref_log_probs, mini.weights)

    def _bypass_normaliser(self, whole: Experience, metrics: StepMetrics) -> float:
        """Costs a pass. A mean per micro-batch would be free, and would make the result depend on the split."""
        config = self.correction
        if not (config.rollout_is and config.rollout_is_batch_normalize and config.loss_type == "reinforce"):
            return 1.0
        result = self.roles.actor.infer(whole.groups)
        metrics.count("perf/computed_tokens", result.tokens)
        gaps = whole.join(output.log_probs for output in result.outputs) - whole.rollout_log_probs
        return correction.normaliser(correction.bounded_weights(gaps, whole.mask, config), whole.mask, config)

    def _totals(self, mini: Experience) -> Totals:
        return Totals.of(mini.mask, mini.kept, self.actor.loss_scale_factor or self.config.data.max_response_length)

    def _record(
        self, role: str, result: UpdateResult[Output], defaults: dict[str, float], metrics: StepMetrics
    ) -> None:
        metrics.add_all(role, {**defaults, **result.metrics})
        metrics.count("perf/computed_tokens", result.tokens)
        metrics.count(f"perf/flops/{role}", self.flops[role].of_update(result.micro_batches, result.cache_misses))
        self.health.record(role, result, metrics)
