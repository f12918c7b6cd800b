"""What the training loop needs from an algorithm."""

from pathlib import Path
from typing import Any, Protocol

from trainer.checkpoints.store import Checkpoint
from trainer.experience import Rollout
from trainer.metrics.step import StepMetrics
from trainer.step.validation import ValidationResult


class Step(Protocol):
    """One training step of an algorithm. The loop in `trainer/run/fit.py` knows algorithms only through this."""

    def run(self, step: int, metrics: StepMetrics) -> list[Rollout]:
        """Trains on one batch, and returns any rollouts, for the report and the trackers. Steps count from 1."""

    def check_health(self, step: int) -> None:
        """Raises `RunFailure` if the run must end. It is called after a step's metrics have been written."""

    def validate(self, step: int, metrics: StepMetrics) -> ValidationResult:
        """Evaluates the current weights on the validation rows."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what one step hands to the next, apart from the models, in a form that JSON can hold."""

    def save(self, folder: Path, step: int) -> None:
        """Writes any state that is too large for `state_dict` into the checkpoint of `step`."""

    def load(self, checkpoint: Checkpoint) -> None:
        """Restores what `state_dict` and `save` put into a checkpoint."""
