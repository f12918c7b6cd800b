"""Counts updates that were skipped for a non-finite loss or gradient, and ends a run in which they persist."""

import logging

from conf.errors import RunFailure
from trainer.metrics.step import StepMetrics
from trainer.roles.model_group import UpdateResult

log = logging.getLogger(__name__)


class NonFiniteGuard:
    """Ends the run after `max_bad_steps` steps in a row have each skipped an update."""

    def __init__(self, max_bad_steps: int) -> None:
        self.max_bad_steps = max_bad_steps
        self.bad_steps = 0
        self._last_problem: str | None = None

    def record(self, role: str, result: UpdateResult, metrics: StepMetrics) -> None:
        metrics.count(f"{role}/skipped_updates", not result.applied)
        if not result.applied:
            self._last_problem = (
                f"{role} loss {result.metrics['loss']:g}, gradient norm {result.metrics['grad_norm']:g}"
            )
            log.warning("Skipped a non-finite update: %s.", self._last_problem)

    def check(self, step: int) -> None:
        """Counts the step as good or bad, and raises at the limit. Call it once after each step."""
        problem, self._last_problem = self._last_problem, None
        self.bad_steps = self.bad_steps + 1 if problem else 0
        if self.bad_steps >= self.max_bad_steps:
            raise RunFailure(
                f"Up to step {step}, {self.bad_steps} steps in a row skipped a non-finite update (last: {problem}). "
                "Lower the learning rate, and check the size of the rewards and any loss or estimator of your own. "
                "trainer.max_nonfinite_steps sets this limit."
            )
