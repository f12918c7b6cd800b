"""Counts updates that were skipped for a non-finite loss or gradient, and ends a run in which they persist."""

import logging

from conf.errors import RunFailure
from trainer.metrics.step import StepMetrics
from trainer.roles.model_group import UpdateResult
from workers.batch import Output

log = logging.getLogger(__name__)


class Health:
    def __init__(self, max_bad_steps: int) -> None:
        self.max_bad_steps = max_bad_steps
        self.bad_steps = 0
        self._trouble: str | None = None

    def record(self, role: str, result: UpdateResult[Output], metrics: StepMetrics) -> None:
        metrics.count(f"{role}/skipped_updates", not result.applied)
        if not result.applied:
            self._trouble = f"{role} loss {result.metrics['loss']:g}, gradient norm {result.metrics['grad_norm']:g}"
            log.warning("Skipped a non-finite update: %s.", self._trouble)

    def check(self, step: int) -> None:
        """Call once after each step."""
        trouble, self._trouble = self._trouble, None
        self.bad_steps = self.bad_steps + 1 if trouble else 0
        if self.bad_steps >= self.max_bad_steps:
            raise RunFailure(
                f"Up to step {step}, {self.bad_steps} steps in a row skipped a non-finite update (last: {trouble}). "
                "Lower the learning rate, and check the size of the rewards and any loss or estimator of your own. "
                "trainer.max_nonfinite_steps sets this limit."
            )
