"""Combines the reward functions' results into one score for each response, and counts their failures."""

import logging
from collections import Counter, defaultdict
from typing import Any

from conf.errors import RunFailure
from trainer.experience import Reward
from workers.reward.messages import FAILURE_KINDS, RewardResult
from workers.reward.registry import RewardSpec

log = logging.getLogger(__name__)

MIN_WINDOW = 16  # A reward ends the run if it fails on most of a window of at least this many responses,
MIN_ALL_FAILED = 4  # or on every response of a batch of at least this many.


class RewardAggregator:
    """Weighs and sums the rewards of each response. A reward that fails on a response gives it `fallback`."""

    def __init__(self, specs: list[RewardSpec], fallback: float) -> None:
        self.specs = specs
        self.fallback = fallback
        self._counts: Counter[str] = Counter()
        self._detail_names: dict[str, set[str]] = defaultdict(set)  # The extra numbers that each reward has returned.
        self._window: dict[str, list[bool]] = defaultdict(list)  # Whether each reward failed on its latest responses.

    def combine(self, locations: list[str], results: list[list[list[RewardResult]]]) -> list[list[Reward]]:
        """Returns a reward for each group and response.

        `results` is indexed by group, response and reward function. `locations` names each group's row, for messages.
        """
        responses = [(where, response) for where, group in zip(locations, results, strict=True) for response in group]
        for index, spec in enumerate(self.specs):
            self._check_failures(spec.label, [(where, response[index]) for where, response in responses])
            self._detail_names[spec.label].update(*(self._details(response, index) for _, response in responses))
        rewards = [list(map(self._weighted_sum, group)) for group in results]
        unscored = [where for where, group in zip(locations, rewards, strict=True) for item in group if not item.parts]
        if unscored:
            self._counts["rewards/unscored"] += len(unscored)
            log.warning(
                "No reward applies to %d responses, such as one to %s. They score 0.", len(unscored), unscored[0]
            )
        return rewards

    def take_counts(self) -> dict[str, int]:
        """Returns the failure counts since the last call, by metric name."""
        counts, self._counts = self._counts, Counter()
        return {f"rewards/failures/{kind}": 0 for kind in FAILURE_KINDS} | dict(counts)

    def state_dict(self) -> dict[str, Any]:
        names = {label: sorted(names) for label, names in self._detail_names.items()}
        return {"detail_names": names, "unjudged": dict(self._window)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detail_names.update({label: set(names) for label, names in state["detail_names"].items()})
        self._window.update(state["unjudged"])

    def _weighted_sum(self, results: list[RewardResult]) -> Reward:
        score, parts = 0.0, {}
        details: dict[str, float] = {}
        for index, (spec, result) in enumerate(zip(self.specs, results, strict=True)):
            value = self.fallback if result.failure else result.value
            if value is not None:
                parts[spec.label] = value
                score += spec.weight * value
                # A failed reward's usual extra numbers count as 0, so that failing never raises an accuracy.
                missed = dict.fromkeys(sorted(self._detail_names[spec.label]), 0.0) if result.failure else {}
                # If two rewards return the same name, the first one's value is kept.
                details = {**self._details(results, index), **missed, **details}
        return Reward(score, parts, details, failed=any(result.failure for result in results))

    def _details(self, results: list[RewardResult], index: int) -> dict[str, float]:
        """Returns one reward's extra numbers. As in verl, if the only reward returns a number, that is also `acc`."""
        result = results[index]
        if len(results) == 1 and result.is_plain_number and result.value is not None:
            return {"acc": result.value}
        return result.details

    def _check_failures(self, label: str, results: list[tuple[str, RewardResult]]) -> None:
        """Counts and logs one reward's failures on a batch, and ends the run if there are too many."""
        failed = [bool(result.failure) for _, result in results if result.failure or result.value is not None]
        window = self._window[label] + failed
        is_full = len(window) >= MIN_WINDOW
        self._window[label] = [] if is_full else window
        failures = [(where, result) for where, result in results if result.failure]
        if not failures:
            return
        where, first = failures[0]
        all_failed = len(failures) == len(results) >= MIN_ALL_FAILED
        if all_failed or (is_full and 2 * sum(window) > len(window)):
            raise RunFailure(
                f"The reward {label} failed on {sum(window)} of {len(window)} responses. "
                f"On one to {where}:\n{first.message}"
            )
        kinds = Counter(result.failure for _, result in failures)
        for kind, count in kinds.items():
            self._counts.update({f"rewards/failures/{kind}": count, f"rewards/{label}/failures/{kind}": count})
        log.warning(
            "The reward %s failed on %d responses (%s), and gives them %g. On one to %s: %s",
            *(label, len(failures), ", ".join(f"{count} {kind}" for kind, count in kinds.items()), self.fallback),
            *(where, first.message.strip().splitlines()[-1]),
        )
