"""DAPO's dynamic sampling (`algorithm.filter_groups`): discards groups whose responses all tie, and draws more."""

import logging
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
    """Decides which groups have a learning signal, and how long a step goes on generating to fill its batch."""

    def __init__(self, config: FilterGroupsConfig, batch_size: int, total_steps: int) -> None:
        self.config = config
        self.batch_size = batch_size
        self.total_steps = total_steps
        self.has_kept = False  # Whether any step so far has kept a group.
        self._has_judged = False  # Under partial rollouts, the first steps may complete no group.
        self._empty_rounds = 0

    def tied(self, rollouts: list[Rollout], metrics: StepMetrics) -> list[bool]:
        """Returns which of a round's groups to discard."""
        tied = [is_tied(rollout, self.config.metric) for rollout in rollouts]
        self._empty_rounds = self._empty_rounds + 1 if all(tied) else 0
        self._has_judged |= bool(rollouts)
        metrics.count("train/num_gen_batches", 1)
        metrics.count("train/discarded_groups", sum(tied))
        if scores := [score for rollout in rollouts for score in rollout.scores]:
            metrics.add("train/unfiltered_score/mean", fmean(scores))
        return tied

    def may_draw(self, draws: int) -> bool:
        """Returns whether a step that has drawn prompts so often is still within `max_num_gen_batches`."""
        return not (self.config.enable and 0 < self.config.max_num_gen_batches <= draws)

    def gives_up(self, step: int, draws: int, kept: int) -> bool:
        """Returns whether a step that has drawn prompts so often must train on fewer groups than a batch."""
        limit = self.config.max_num_gen_batches
        if draws < limit or (limit <= 0 and self._empty_rounds < MAX_EMPTY_ROUNDS):
            return False
        log.warning(
            "Step %d trains on %d of %d groups: in %d rounds all others tied. The rows may be too easy or "
            "too hard; algorithm.filter_groups.max_num_gen_batches allows more rounds.",
            *(step, kept, self.batch_size, draws),
        )
        return True

    def finish_step(self, step: int, kept: int, rounds: int, metrics: StepMetrics) -> None:
        """Raises `RunFailure` if the run's first steps have kept no group. `rounds` is only for the message."""
        self.has_kept |= bool(kept)
        self._empty_rounds = 0
        metrics.count("train/kept_groups", kept)
        if self._has_judged and not self.has_kept and step >= min(MAX_FIRST_EMPTY_STEPS, self.total_steps):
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
