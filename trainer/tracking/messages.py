"""What the driver sends to a tracker's process. Plain values, so that the process imports no PyTorch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

STEP = "training/global_step"


@dataclass(frozen=True)
class TrackerSetup:
    folder: Path  # Each library keeps its files in the subfolder of its name.
    run_id: str
    project: str
    name: str
    group: str | None
    config: dict[str, Any]  # Without secrets.
    first_step: int  # A resumed run may have sent this step and later ones before.
    offline: bool = False  # False leaves the mode to the library's own settings.


@dataclass(frozen=True)
class TrackedSample:
    row: int
    prompt: str
    response: str
    answer: str
    score: float
    images: list[bytes]  # PNG

    @property
    def caption(self) -> str:
        return f"row {self.row}, score {self.score:.4g}"

    @property
    def text(self) -> str:
        return f"{self.caption}\n\n[prompt]\n{self.prompt}\n\n[response]\n{self.response}\n\n[answer]\n{self.answer}"


@dataclass(frozen=True)
class Entry:
    step: int
    metrics: dict[str, float]
    samples: dict[str, list[TrackedSample]] = field(default_factory=dict)  # Under `train` and `val`.


@dataclass(frozen=True)
class End:
    failed: bool


class Client(Protocol):
    """A module of `clients` has one, made from a `TrackerSetup`. Any call may fail, or never return."""

    place: str  # Where the user finds the run.

    def log(self, entry: Entry) -> None: ...

    def finish(self, failed: bool) -> None: ...
