"""The messages that the driver sends to a tracker's process. They are plain values, so it needs no PyTorch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

STEP = "training/global_step"


@dataclass(frozen=True)
class TrackerSetup:
    """The first message to a tracker's process, with all that it needs to start or resume a run."""

    folder: Path  # Each library keeps its files in the subfolder of its name.
    run_id: str
    project: str
    name: str
    group: str | None
    config: dict[str, Any]  # The run's config, with secrets hidden.
    first_step: int  # A resumed run may have sent this step and later ones before.
    offline: bool = False  # False leaves the mode to the library's own settings.


@dataclass(frozen=True)
class TrackedSample:
    """A prompt and one of its responses, as a tracker displays them."""

    row: int
    prompt: str
    response: str  # Of an episode: its turns and observations, each under a heading.
    answer: str
    score: float
    images: list[bytes]  # Each is a PNG file's content. The prompt's come before the observations'.

    @property
    def caption(self) -> str:
        return f"row {self.row}, score {self.score:.4g}"

    @property
    def captioned_images(self) -> list[tuple[bytes, str]]:
        """Each image with its number, by which an episode's text refers to it."""
        return [(image, f"{self.caption}, image {number}") for number, image in enumerate(self.images)]

    @property
    def text(self) -> str:
        return f"{self.caption}\n\n[prompt]\n{self.prompt}\n\n[response]\n{self.response}\n\n[answer]\n{self.answer}"


@dataclass(frozen=True)
class Entry:
    """One step's metrics and samples."""

    step: int
    metrics: dict[str, float]
    samples: dict[str, list[TrackedSample]] = field(default_factory=dict)  # The keys are `train` and `val`.


@dataclass(frozen=True)
class End:
    """The last message to a tracker's process, which makes it finish the run."""

    failed: bool


class Client(Protocol):
    """The interface to one tracker's library.

    Each module of `clients` has a `Client` that is constructed from a `TrackerSetup`. Any call may fail, or never
    return.
    """

    location: str  # Tells the user where to find the run: a URL, or a command.

    def log(self, entry: Entry) -> None: ...

    def finish(self, failed: bool) -> None: ...
