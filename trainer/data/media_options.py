"""Reads the options inside an image or video entry, under the names that qwen-vl-utils gives them."""

import math
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from trainer.data.errors import BadRow

_IMAGE_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_SAMPLING_OPTIONS = ("fps", "nframes", "min_frames", "max_frames", "video_start", "video_end")
# These keys hold the media itself. OpenAI's `detail` asks nothing of an open model.
_OTHER_KEYS = {"type", "bytes", "path", "url", "image", "image_url", "video", "video_url", "frames", "detail"}


@dataclass(frozen=True)
class MediaOptions:
    """The options of one image or video. Each takes precedence over the config's setting of the same thing."""

    min_pixels: float | None = None
    max_pixels: float | None = None
    resized_height: float | None = None
    resized_width: float | None = None
    total_pixels: float | None = None  # The limit for a whole video, in which two frames count as one.
    fps: float | None = None  # The rate at which a file is sampled, or the rate of a list of frames.
    nframes: float | None = None
    min_frames: float | None = None
    max_frames: float | None = None
    video_start: float | None = None  # In seconds.
    video_end: float | None = None
    sample_fps: float | None = None  # The rate of a list of frames.
    raw_fps: float | None = None  # The rate of the video that a list of frames was taken from.

    @property
    def sets_size(self) -> bool:
        return bool(self.min_pixels or self.max_pixels or self.resized_height or self.total_pixels)

    @property
    def sets_sampling(self) -> bool:
        return any(getattr(self, name) is not None for name in _SAMPLING_OPTIONS)


_KNOWN = {"image": _IMAGE_OPTIONS, "video": tuple(field.name for field in fields(MediaOptions))}
NO_OPTIONS = MediaOptions()


def read_options(entry: Any, kind: str, warnings: list[str]) -> MediaOptions:
    """Returns the options of an "image" or "video" entry, and adds a warning for each key that has no effect.

    A key that is a misspelling of an option raises BadRow.
    """
    if not isinstance(entry, dict):
        return NO_OPTIONS
    values = {}
    for name, value in entry.items():
        # Parquet gives every entry the keys of all the others, as nulls.
        if name in _OTHER_KEYS or value is None or value != value:
            continue
        if name in _KNOWN[kind]:
            values[name] = number(value, f"the {kind} option {name}", allows_zero=name == "video_start")
        elif meant := get_close_matches(str(name).lower(), _KNOWN[kind], n=1, cutoff=0.85):
            raise BadRow(f"there is no {kind} option {name}; did you mean {meant[0]}?")
        else:
            warnings.append(f"The {kind} option {name} has no effect. The options are {', '.join(_KNOWN[kind])}.")
    if ("resized_height" in values) != ("resized_width" in values):
        raise BadRow(f"the {kind} options resized_height and resized_width go together; give both")
    if "fps" in values and "nframes" in values:
        raise BadRow("a video has both fps and nframes; give one")
    for low, high in (("min_pixels", "max_pixels"), ("min_frames", "max_frames"), ("video_start", "video_end")):
        if values.get(low, 0) > values.get(high, math.inf):
            raise BadRow(f"the {kind} option {low} is more than {high}")
    return MediaOptions(**values) if values else NO_OPTIONS


def number(value: Any, name: str, allows_zero: bool = False) -> float:
    """Returns a positive number, which a CSV cell holds as text, or raises BadRow."""
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if isinstance(value, bool) or not (0 < result < math.inf or (allows_zero and result == 0)):
        raise BadRow(f"{name} is {value!r:.50}; make it a positive number")
    return result
