"""The driver's handle on the reward workers."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace

from conf.schema import Config
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from trainer.experience import Rollout
from trainer.rewards.aggregate import RewardAggregator
from trainer.rewards.requests import tokenized_group
from trainer.roles.reward_model import RewardModelGroup, Scores
from trainer.roles.reward_stream import RewardStream
from workers.batch import Group
from workers.cluster.group import Pending, WorkerGroup
from workers.reward.messages import TokenizedGroup
from workers.reward.worker import RewardWorker


class RewardWorkerGroup:
    """Scores rollouts. The reward workers have processes of their own, so they work while the models do."""

    def __init__(
        self, workers: WorkerGroup[RewardWorker], encoder: PromptEncoder, aggregator: RewardAggregator, config: Config
    ) -> None:
        self.workers = workers
        self.encoder = encoder
        self.aggregator = aggregator
        self.model: RewardModelGroup | None = None  # It is set once a reward model has started.
        reward = config.reward
        on_engines_device = reward.shares_devices and config.actor_rollout_ref.hybrid_engine
        server_takes_turns = reward.serves_model and not reward.reward_model.enable_resource_pool
        # Whether the reward functions may run while the engine generates.
        self.overlaps_generation = not (
            workers.pool.is_inline or on_engines_device or server_takes_turns or config.is_deterministic
        )

    def start(self, rows: Sequence[Row], step: int, all_finish: bool = True, judged_together: int = 0) -> "Scoring":
        """Prepares to score one group for each of these rows, or, unless `all_finish`, for some of them.

        A reward's failures end the run only by their share of at least `judged_together` responses.
        """
        streams = self.overlaps_generation and (all_finish or not self._needs_whole_slices)
        stream = RewardStream(self.workers, len(rows), self._needs_whole_slices) if streams else None
        return Scoring(self, rows, step, stream, judged_together)

    def submit(self, rollouts: Sequence[Rollout], step: int) -> Pending[None]:
        """Starts scoring. The returned function waits for it, and sets each sample's `text` and `reward`."""
        return self.start([rollout.row for rollout in rollouts], step).submit(rollouts)

    @functools.cached_property
    def _needs_whole_slices(self) -> bool:
        """Whether a score could depend on which groups share a call, so that timing must not decide that."""
        return any(self.workers.broadcast(RewardWorker.scores_in_batches))


class Scoring:
    """The scoring of one batch. The reward functions may start on single groups, and a scalar head takes all."""

    def __init__(
        self,
        rewards: RewardWorkerGroup,
        rows: Sequence[Row],
        step: int,
        stream: RewardStream | None,
        judged_together: int,
    ) -> None:
        self.rewards, self.rows, self.step, self.stream = rewards, rows, step, stream
        self.judged_together = judged_together
        self._started: dict[int, TokenizedGroup] = {}

    def add(self, index: int, group: Group) -> None:
        """Starts the reward functions on a group, if they may run while the engine does. Any thread may call it."""
        if self.stream:
            self._started[index] = self._tokenized(index, group)
            self.stream.add({index: self._started[index]})

    def submit(self, rollouts: Sequence[Rollout], indices: Sequence[int] | None = None) -> Pending[None]:
        """Starts the rest, once the engine is done. The returned function waits, and sets each `text` and `reward`.

        `indices` says which rows the rollouts are for, if not for all.
        """
        indices = range(len(rollouts)) if indices is None else indices
        rewards, numbered = self.rewards, zip(indices, rollouts, strict=True)
        rest = {index: self._tokenized(index, item.group) for index, item in numbered if index not in self._started}
        groups = [rest.get(index) or self._started[index] for index in indices]

        def call() -> Scores:
            if not self.stream:
                return rewards.workers.scatter(RewardWorker.decode_and_score, groups)
            self.stream.add(rest)
            return functools.partial(self.stream.wait, indices)

        start = time.perf_counter()
        pending = rewards.model.submit(rollouts, groups, call) if rewards.model else call()
        submit_s = time.perf_counter() - start  # The inline executor does all its work here.

        def wait() -> None:
            start = time.perf_counter()
            scored = pending()
            waited_s = submit_s + time.perf_counter() - start
            locations, results = [rollout.row.where for rollout in rollouts], [group.results for group in scored]
            combined = rewards.aggregator.combine(locations, results, waited_s, self.judged_together)
            for rollout, group, group_rewards in zip(rollouts, scored, combined, strict=True):
                for sample, text, reward in zip(rollout.samples, group.texts, group_rewards, strict=True):
                    sample.text = text
                    sample.reward = replace(reward, left_out=True) if sample.response.failure else reward

        return wait

    def _tokenized(self, index: int, group: Group) -> TokenizedGroup:
        return tokenized_group(self.rewards.encoder, self.rows[index], group, self.step)
