"""Counts and reports the episodes whose environment failed, and ends a run in which most do."""

import logging
from collections import Counter
from collections.abc import Sequence

from conf.errors import RunFailure
from trainer.experience import Rollout
from workers.reward.messages import FAILURE_KINDS

log = logging.getLogger(__name__)

MIN_FAILED = 16  # A run ends if more than half of a batch's episodes fail, and at least so many,
MIN_ALL_FAILED = 4  # or if all do, and at least so many.


class EpisodeFailures:
    """Judges at least `batch_size` groups together, since one bad row may be all that a round has finished."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self._warned_tools: set[str] = set()
        self._window: Counter[str] = Counter()  # The groups, episodes and failures that are not yet judged.

    def check(self, rollouts: Sequence[Rollout]) -> dict[str, int]:
        """Returns the failures' counts by metric name, or nothing if there is no episode. It may raise RunFailure."""
        episodes = [(item.row.where, own.response) for item in rollouts for own in item.samples if own.response.turns]
        if not episodes:
            return {}
        for where, response in episodes:
            for call in (call for turn in response.turns for call in turn.calls if call.error):
                # The model can make up any number of names, so only the first few are shown.
                if call.name not in self._warned_tools and len(self._warned_tools) < MIN_ALL_FAILED:
                    self._warned_tools.add(call.name)
                    log.warning(
                        "A call of %.60r failed, and the model was told so. On %s: %.300s "
                        "Later ones are only counted, in tools/failure_frequency.",
                        *(call.name, where, call.error),
                    )
        failures = [(where, response.failure) for where, response in episodes if response.failure]
        kinds = Counter(failure.kind for _, failure in failures)
        window = self._window + Counter(groups=len(rollouts), episodes=len(episodes), failures=len(failures))
        is_full = window["groups"] >= self.batch_size
        self._window = Counter() if is_full else window
        if failures:
            (where, first), failed, judged = failures[0], window["failures"], window["episodes"]
            if is_full and (failed == judged >= MIN_ALL_FAILED or (failed >= MIN_FAILED and 2 * failed > judged)):
                raise RunFailure(
                    f"The environment failed in {failed} of {judged} episodes. In one of {where}:\n{first.message}"
                )
            log.warning(
                "The environment failed in %d episodes (%s), which are left out. In one of %s: %s",
                *(len(failures), ", ".join(f"{number} {kind}" for kind, number in kinds.items())),
                *(where, first.message.strip().splitlines()[-1]),
            )
        return {f"tools/failures/{kind}": kinds[kind] for kind in FAILURE_KINDS}
