"""The critic's optimizer steps on one batch."""

from collections.abc import Sequence

from conf.actor_schema import ActorConfig
from conf.schema import CriticConfig
from trainer.algorithms.objective import ValueObjective
from trainer.algorithms.schedule import learning_rate
from trainer.experience import Rollout, mini_batches, samples_of
from trainer.metrics.step import StepMetrics
from trainer.step.optimizer_step import OptimizerStep, loss_normalizer


class CriticUpdate:
    """Trains the critic for `ppo_epochs` passes over a batch, with one optimizer step for each mini-batch."""

    def __init__(
        self,
        optimizer_step: OptimizerStep,
        config: CriticConfig,
        actor: ActorConfig,
        length_scale: float,
        total_steps: int,
        seed: int,
    ) -> None:
        """Reads the critic's settings. Those that are null fall back to the actor's."""
        self.optimizer_step = optimizer_step
        self.config = config
        self.loss_agg_mode = config.loss_agg_mode or actor.loss_agg_mode
        self.mini_batch_size = config.ppo_mini_batch_size or actor.ppo_mini_batch_size
        self.epochs = config.ppo_epochs or actor.ppo_epochs
        self.shuffles = actor.shuffle if config.shuffle is None else config.shuffle
        self.seed = next(own for own in (config.data_loader_seed, actor.data_loader_seed, seed) if own is not None)
        self.length_scale = length_scale
        self.total_steps = total_steps

    def __call__(self, rollouts: Sequence[Rollout], step: int, metrics: StepMetrics) -> None:
        lr = learning_rate(self.config.optim, step, self.total_steps)
        seeds = [(self.seed, step, epoch) if self.shuffles else None for epoch in range(self.epochs)]
        with metrics.timer("update_critic"):
            for mini_batch in (batch for seed in seeds for batch in mini_batches(rollouts, self.mini_batch_size, seed)):
                samples = samples_of(mini_batch)
                objective = ValueObjective(
                    self.config.cliprange_value,
                    self.loss_agg_mode,
                    loss_normalizer(mini_batch, self.length_scale),
                    mask=[sample.accepted_mask for sample in samples],
                    old_values=[sample.values for sample in samples],
                    returns=[sample.returns for sample in samples],
                )
                self.optimizer_step(mini_batch, objective, lr, metrics)
