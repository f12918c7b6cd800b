"""The driver's handle on the reward workers."""

import functools
import time
from collections.abc import Sequence

from trainer.data.prompts import PromptEncoder
from trainer.experience import Rollout
from trainer.rewards.aggregate import RewardAggregator
from trainer.rewards.requests import tokenized_group
from trainer.roles.reward_model import RewardModelGroup
from workers.cluster.group import Pending, WorkerGroup
from workers.reward.worker import RewardWorker


class RewardWorkerGroup:
    """Scores rollouts. The reward workers have processes of their own, so they work while the models do."""

    def __init__(
        self, workers: WorkerGroup[RewardWorker], encoder: PromptEncoder, aggregator: RewardAggregator
    ) -> None:
        self.workers = workers
        self.encoder = encoder
        self.aggregator = aggregator
        self.model: RewardModelGroup | None = None  # It is set once a reward model has started.

    def submit(self, rollouts: Sequence[Rollout], step: int) -> Pending[None]:
        """Starts scoring. The returned function waits for it, and sets each sample's `text` and `reward`."""
        groups = [tokenized_group(self.encoder, rollout.row, rollout.group, step) for rollout in rollouts]
        start = time.perf_counter()
        call = functools.partial(self.workers.scatter, RewardWorker.decode_and_score, groups)
        pending = self.model.submit(rollouts, groups, call) if self.model else call()
        submit_s = time.perf_counter() - start  # The inline executor does all its work here.

        def wait() -> None:
            start = time.perf_counter()
            scored = pending()
            waited_s = submit_s + time.perf_counter() - start
            locations = [rollout.row.where for rollout in rollouts]
            rewards = self.aggregator.combine(locations, [group.results for group in scored], waited_s)
            for rollout, group, group_rewards in zip(rollouts, scored, rewards, strict=True):
                for sample, text, reward in zip(rollout.samples, group.texts, group_rewards, strict=True):
                    sample.text, sample.reward = text, reward

        return wait
