"""The actor's optimizer steps on one batch, without the passes that cannot change a weight."""

from collections.abc import Sequence
from dataclasses import replace

from conf.actor_schema import ActorConfig
from conf.algorithm_schema import POLICY_LOSSES, RolloutCorrectionConfig
from trainer.algorithms.correction import importance_weights, weight_normalizer
from trainer.algorithms.objective import PolicyObjective
from trainer.algorithms.schedule import learning_rate
from trainer.experience import Rollout, groups_of, mini_batches, samples_of
from trainer.metrics.step import StepMetrics
from trainer.outputs.progress import progress_bar
from trainer.step.inference import compute_old_log_probs, set_old_log_probs
from trainer.step.mini_batch import MiniBatch
from trainer.step.optimizer_step import OptimizerStep, loss_normalizer
from trainer.step.step_plan import StepPlan

# The objective's metrics on a mini-batch whose groups were all skipped.
_METRICS_WITHOUT_ADVANTAGE = dict.fromkeys(("pg_loss", "pg_clipfrac", "pg_clipfrac_lower", "ppo_kl"), 0.0)


class ActorUpdate:
    """Trains the actor for `ppo_epochs` passes over a batch, with one optimizer step for each mini-batch."""

    def __init__(
        self,
        optimizer_step: OptimizerStep,
        config: ActorConfig,
        correction: RolloutCorrectionConfig,
        length_scale: float,
        total_steps: int,
        seed: int,
    ) -> None:
        self.optimizer_step = optimizer_step
        self.actor = optimizer_step.workers
        self.config = config
        self.correction = correction
        self.length_scale = length_scale
        self.total_steps = total_steps
        self.seed = seed

    def __call__(self, rollouts: Sequence[Rollout], step: int, plan: StepPlan, metrics: StepMetrics) -> None:
        """Updates the actor. Afterwards every sample has `old_log_probs`, whether or not the plan recomputed them."""
        config, correction = self.config, self.correction
        epochs = [self._mini_batches(rollouts, step, epoch, plan) for epoch in range(config.ppo_epochs)]
        recording = 0 if plan.recomputes_old_log_probs else self._prepare_old_log_probs(epochs[0], metrics)
        lr = learning_rate(config.optim, step, self.total_steps)
        default_metrics = _METRICS_WITHOUT_ADVANTAGE | ({"kl_coef": config.kl_loss_coef} if config.use_kl_loss else {})
        if config.off_policy_sequence_mask_delta is not None:
            default_metrics["off_policy_masked"] = 0.0
        updates = [batch for batches in epochs for batch in batches]
        bar = progress_bar("Updating", len(updates), "update", hidden=len(updates) == 1)
        with metrics.timer("update_actor"), bar as progress:
            for number, batch in enumerate(updates):
                if number == recording and correction.rollout_is and not correction.bypass_mode:
                    self._compute_is_weights(rollouts)  # From here on, all old log-probs are known.
                objective = self._objective(batch, step, plan, on_policy=number < recording, metrics=metrics)
                if config.magnifies_drift and not (correction.bypass_mode or (number and lr)):
                    # No weight has moved yet, so lp - old is a rounding error that depends on the micro-batches.
                    objective = replace(objective, old_log_probs=None)
                result = self.optimizer_step(batch.trained, objective, lr, metrics, default_metrics)
                if number < recording:
                    set_old_log_probs(batch.trained, result.outputs)
                metrics.count_saved_tokens("zero_advantage", groups_of(batch.skipped))
                progress.update()

    def split(self, rollouts: Sequence[Rollout], step: int, epoch: int) -> list[Sequence[Rollout]]:
        """Splits a batch into one epoch's mini-batches. Under `actor.shuffle`, each epoch has its own order."""
        config = self.config
        order_seed = self.seed if config.data_loader_seed is None else config.data_loader_seed
        return mini_batches(rollouts, config.ppo_mini_batch_size, (order_seed, step, epoch) if config.shuffle else None)

    def _mini_batches(self, rollouts: Sequence[Rollout], step: int, epoch: int, plan: StepPlan) -> list[MiniBatch]:
        return [
            MiniBatch.build(batch, self.config, plan.skips_zero_advantage_groups, seed=(self.seed, step, epoch, number))
            for number, batch in enumerate(self.split(rollouts, step, epoch), 1)
        ]

    def _prepare_old_log_probs(self, batches: list[MiniBatch], metrics: StepMetrics) -> int:
        """Computes the old log-probs that no update will supply, and returns how many leading updates supply theirs.

        The first update runs on the old weights, so its forward pass gives its own groups' old log-probs.
        Under `bypass_mode` only metrics read them, so every mini-batch's first forward pass will do.
        """
        recording = len(batches) if self.correction.bypass_mode else 1
        remaining = [rollout for batch in batches[:recording] for rollout in batch.skipped]
        remaining += [rollout for batch in batches[recording:] for rollout in batch.rollouts]
        compute_old_log_probs(self.actor, remaining, metrics)
        if not self.correction.bypass_mode:
            metrics.count_saved_tokens("old_pass", groups_of(batches[0].trained))
        return recording

    def _compute_is_weights(self, rollouts: Sequence[Rollout]) -> None:
        samples = samples_of(rollouts)
        weights = importance_weights(
            [sample.old_log_probs for sample in samples],
            [sample.response.log_probs for sample in samples],
            [sample.response.loss_mask for sample in samples],
            self.correction,
        )
        for sample, sample_weights in zip(samples, weights, strict=True):
            sample.is_weights = sample_weights

    def _objective(
        self, batch: MiniBatch, step: int, plan: StepPlan, on_policy: bool, metrics: StepMetrics
    ) -> PolicyObjective:
        """Builds the loss of the mini-batch's trained groups.

        `on_policy` means that this update's own forward pass gives the old log-probs. Under `bypass_mode` the
        engine's are used instead, whatever its value.
        """
        samples, config, correction = samples_of(batch.trained), self.config, self.correction
        rollout_log_probs = [sample.response.log_probs for sample in samples]
        is_users_loss = config.policy_loss.loss_mode not in POLICY_LOSSES
        reads_ref = config.use_kl_loss or (is_users_loss and plan.computes_ref_log_probs)
        objective = PolicyObjective(
            config,
            loss_normalizer(batch.rollouts, self.length_scale),
            mask=[sample.accepted_mask for sample in samples],
            advantages=[sample.advantages for sample in samples],
            ref_log_probs=[sample.ref_log_probs for sample in samples] if reads_ref else None,
            rollout_log_probs=rollout_log_probs if config.off_policy_sequence_mask_source == "rollout" else None,
            step=step,
            high_entropy=batch.high_entropy,
            high_covariance=batch.high_covariance,
        )
        if correction.bypass_mode:
            return replace(
                objective,
                old_log_probs=rollout_log_probs,
                correction=correction,
                rollout_log_probs=rollout_log_probs,
                is_weight_normalizer=self._bypass_normalizer(batch.rollouts, metrics),
            )
        if on_policy:
            if correction.rollout_is:
                return replace(objective, correction=correction, rollout_log_probs=rollout_log_probs)
            return objective
        return replace(
            objective,
            old_log_probs=[sample.old_log_probs for sample in samples],
            is_weights=[sample.is_weights for sample in samples] if correction.rollout_is else None,
        )

    def _bypass_normalizer(self, rollouts: Sequence[Rollout], metrics: StepMetrics) -> float:
        """Returns the mean IS weight of a mini-batch under the current weights, if the loss is divided by it.

        It costs a forward pass. A mean for each micro-batch would be free, but would depend on the split.
        """
        if not (self.correction.applies_is_weights and self.correction.rollout_is_batch_normalize):
            return 1.0
        result, responses = self.actor.infer(groups_of(rollouts)), [item.response for item in samples_of(rollouts)]
        metrics.count("perf/computed_tokens", result.tokens)
        return weight_normalizer(
            [log_probs for log_probs, _ in result.outputs],
            [response.log_probs for response in responses],
            [response.loss_mask for response in responses],
            self.correction,
        )
