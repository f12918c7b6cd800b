"""The algorithm: generate, score, compare within each group, update."""

import torch

from trainer.algorithms.advantages import grpo_advantages
from trainer.algorithms.objective import PolicyObjective
from trainer.algorithms.schedule import learning_rate
from trainer.data.order import RowOrder
from trainer.experience import Experience
from trainer.job import Job
from trainer.roles import Roles
from trainer.sampling import training_sampling
from trainer.tracking.dumps import dump_rollouts
from trainer.tracking.metrics import StepMetrics


class Loop:
    def __init__(self, job: Job, roles: Roles) -> None:
        self.job = job
        self.roles = roles
        self.config = config = job.config
        self.order = RowOrder(
            len(job.train_rows), config.data.train_batch_size, config.data.shuffle, config.trainer.seed
        )

    def run_step(self, step: int, metrics: StepMetrics) -> Experience:
        roles, actor = self.roles, self.config.actor_rollout_ref.actor

        with metrics.timer("gen"):
            rows = [self.job.train_rows[index] for index in self.order.draw()]
            batch = Experience.of(roles.generate(rows, training_sampling(self.config, step)))
        with metrics.timer("reward"):
            scoring = roles.start_scoring(rows, batch.groups)
        with metrics.timer("old_log_prob"):
            old = roles.old_pass(batch.groups)
            batch.old_log_probs = batch.join(scores.log_probs for scores in old.scores)
            metrics.add("actor/entropy", batch.join(scores.entropy for scores in old.scores)[batch.mask].mean().item())
            metrics.count("perf/computed_tokens", old.tokens)
        if actor.use_kl_loss:
            with metrics.timer("ref"):
                ref = roles.ref_pass(batch.groups)
                batch.ref_log_probs = batch.join(scores.log_probs for scores in ref.scores)
                metrics.count("perf/computed_tokens", ref.tokens)
                metrics.add("actor/kl_coef", actor.kl_loss_coef)
        with metrics.timer("reward"):
            rollouts = scoring()
        dump_rollouts(self.config.trainer.rollout_data_dir, step, rollouts, self.job.encoder)

        with metrics.timer("adv"):
            scores = [[reward.score for reward in rollout.rewards] for rollout in rollouts]
            advantages = grpo_advantages(torch.tensor(scores, dtype=torch.float64))
            batch.advantages = advantages.float().view(-1, 1) * batch.mask

        with metrics.timer("update_actor"):
            rate = learning_rate(actor.optim, step, self.job.total_steps)
            for mini in batch.mini_batches(actor.ppo_mini_batch_size):
                assert mini.advantages is not None and mini.old_log_probs is not None
                objective = PolicyObjective(
                    actor, mini.mask, mini.advantages, mini.old_log_probs, mini.ref_log_probs, int(mini.mask.sum())
                )
                result = roles.update_actor(mini.groups, objective, rate)
                for name, value in {**result.metrics, "lr": rate}.items():
                    metrics.add(f"actor/{name}", value)
                metrics.count("perf/computed_tokens", result.tokens)

        metrics.count("training/epoch", self.order.epoch)
        metrics.describe(batch, rollouts, self.config.data)
        return batch
