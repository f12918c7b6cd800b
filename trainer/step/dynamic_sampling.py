"""DAPO's dynamic sampling (`algorithm.filter_groups`): discards groups whose responses all tie, and draws more."""

import itertools
import logging
from collections.abc import Callable
from statistics import fmean

from conf.algorithm_schema import FilterGroupsConfig
from conf.errors import RunFailure
from trainer.experience import Reward, Rollout
from trainer.metrics.step import StepMetrics

log = logging.getLogger(__name__)

# Without a limit on rounds, the filter gives up after this many in a row that keep nothing.
MAX_EMPTY_ROUNDS = 10
# A run whose filter keeps nothing in its first steps would never learn. Later it means that the rows are mastered.
MAX_FIRST_EMPTY_STEPS = 5

_SCORE_NAMES = (None, "reward", "score", "seq_reward", "seq_final_reward")


class GroupFilter:
    """Fills a batch with groups that have a learning signal, over several rounds of generation."""

    def __init__(self, config: FilterGroupsConfig, batch_size: int, total_steps: int) -> None:
        self.config = config
        self.batch_size = batch_size
        self.total_steps = total_steps
        self.has_kept = False  # Whether any step so far has kept a group.

    def fill_batch(
        self, scored_round: Callable[[int], list[Rollout]], step: int, metrics: StepMetrics
    ) -> list[Rollout]:
        """Calls `scored_round` with 1, 2, ... until the batch is full or the rounds are used up."""
        kept: list[Rollout] = []
        limit, empty_rounds = self.config.max_num_gen_batches, 0
        for number in itertools.count(1):
            rollouts = scored_round(number)
            untied = [rollout for rollout in rollouts if not is_tied(rollout, self.config.metric)]
            kept += untied
            empty_rounds = 0 if untied else empty_rounds + 1
            metrics.count("train/num_gen_batches", 1)
            metrics.count("train/discarded_groups", len(rollouts) - len(untied))
            if scores := [score for rollout in rollouts for score in rollout.scores]:
                metrics.add("train/unfiltered_score/mean", fmean(scores))
            if len(kept) >= self.batch_size:
                break
            if number == limit or (limit <= 0 and empty_rounds == MAX_EMPTY_ROUNDS):
                log.warning(
                    "Step %d trains on %d of %d groups: in %d rounds all others tied. The rows may be too easy or "
                    "too hard; algorithm.filter_groups.max_num_gen_batches allows more rounds.",
                    *(step, len(kept), self.batch_size, number),
                )
                break
        self.has_kept |= bool(kept)
        metrics.count("train/kept_groups", min(len(kept), self.batch_size))
        return kept[: self.batch_size]

    def check_progress(self, step: int, rounds: int) -> None:
        """Raises `RunFailure` if the run's first steps have kept no group. `rounds` is only for the message."""
        if not self.has_kept and step >= min(MAX_FIRST_EMPTY_STEPS, self.total_steps):
            raise RunFailure(
                f"In {rounds} rounds every group tied, so nothing was trained. Check the reward, "
                "or raise algorithm.filter_groups.max_num_gen_batches if the rows are very hard."
            )


def is_tied(rollout: Rollout, metric: str | None = "reward") -> bool:
    """Returns whether no two of the group's responses differ in `metric`, not counting those that are left out.

    It is False if only one response was generated.
    """
    rewards = [sample.reward for sample in rollout.without_left_out().samples]
    values = {_value(reward, metric) for reward in rewards}
    if None in values:
        known = ", ".join(["reward", "score", *rewards[0].components])
        raise RunFailure(
            f"The reward gave no {metric} for {rollout.row.where}. "
            f"Set algorithm.filter_groups.metric to one of {known}."
        )
    return len(rollout.samples) > 1 and len(values) <= 1


def _value(reward: Reward, metric: str | None) -> float | None:
    """Returns the number that `algorithm.filter_groups.metric` names, or None if the reward has no such number."""
    if metric == "score" and reward.score_before_penalty is not None:
        return reward.score_before_penalty
    if metric in _SCORE_NAMES:
        return reward.score
    return reward.components.get(str(metric), 0.0 if reward.failed else None)
