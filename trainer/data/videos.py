"""Reads videos, given as a file or as a list of frames with a frame rate. No other module imports PyAV."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from conf.data_schema import DataConfig
from conf.errors import ConfigError
from trainer.data.errors import BadRow
from trainer.data.images import MAX_PIXELS, decode_image, image_size
from trainer.data.media import Locator, Media, describe, open_media


@dataclass(frozen=True)
class Video:
    """A row's video, located but not decoded."""

    media: list[Media]  # The frames, or the one file.
    fps: float | None  # None for a file, whose header gives the frame rate.


@dataclass(frozen=True)
class Clip:
    """The frames of a video that are sampled for the model."""

    indices: tuple[int, ...]
    total_frames: int
    fps: float
    size: tuple[int, int]  # Height and width.


def locate_video(cell: Any, locator: Locator, default_fps: Any) -> Video:
    """Finds the file or the frames that a row's video cell refers to.

    `default_fps` applies to a list of frames whose cell gives no frame rate.
    """
    fps = default_fps
    if isinstance(cell, dict):
        fps = fps if cell.get("fps") is None else cell["fps"]
        cell = cell.get("video") or cell.get("frames") or cell
    if not isinstance(cell, list):
        return Video([locator.locate(cell)], None)
    if not cell or not isinstance(fps, int | float) or not 0 < fps < float("inf"):
        raise BadRow(f"a video has {len(cell)} frames at fps={fps!r}; it needs frames and a positive number")
    return Video([locator.locate(frame) for frame in cell], fps)


def plan_clip(video: Video, config: DataConfig) -> Clip:
    """Chooses evenly spaced frames of a video, from its headers and without decoding it."""
    if video.fps is not None:
        total = wanted = len(video.media)
        sizes = [image_size(frame) for frame in video.media]  # Reading every header finds a bad frame early.
        fps, size = video.fps, sizes[0]
    else:
        with _opened(video.media[0]) as (container, stream):
            total = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
            fps, size = float(stream.average_rate or stream.guessed_rate or 0), (stream.height, stream.width)
        if not (total and fps and 0 < size[0] * size[1] <= MAX_PIXELS):
            raise BadRow(f"{describe(video.media[0], 'video')} has {total} frames of {size} at fps={fps}")
        wanted = min(round(total / fps * config.video_fps), total)
    # The vision tower takes frames in pairs, so a clip has at least two.
    indices = np.linspace(0, total - 1, max(min(wanted, config.max_video_frames), 2)).round().astype(int)
    return Clip(tuple(indices.tolist()), total, fps, size)


def decode_clip(video: Video, clip: Clip) -> list[Image.Image]:
    """Decodes the clip's frames, upright and all at the size of the first."""
    wanted, frames = set(clip.indices), {}
    if video.fps is not None:
        frames = {index: decode_image(video.media[index]) for index in wanted}
    else:
        with _opened(video.media[0]) as (container, stream):
            for index, frame in enumerate(container.decode(stream)):
                if index in wanted:
                    frames[index] = frame.to_image().rotate(frame.rotation, expand=True)
        if not frames:
            raise BadRow(f"{describe(video.media[0], 'video')} has no frame that can be decoded")
    # A header may count a few frames more than there are, and a list may mix sizes.
    last, size = frames[max(frames)], frames[min(frames)].size
    return [frames.get(index, last).resize(size) for index in clip.indices]


@contextlib.contextmanager
def _opened(media: Media) -> Iterator[tuple[Any, Any]]:
    """Opens a video file with PyAV, and yields its container and its first video stream."""
    try:
        import av
    except ImportError:
        raise ConfigError(
            "Video files need PyAV. Run `pip install av`, or give each video as a list of frames."
        ) from None
    try:
        # No protocol is allowed, so that a playlist in a dataset cannot make FFmpeg open other files or addresses.
        with open_media(media) as file, av.open(file, mode="r", options={"protocol_whitelist": "none"}) as container:
            yield container, container.streams.video[0]
    except (av.FFmpegError, OSError, IndexError) as error:
        raise BadRow(f"cannot read {describe(media, 'video')} ({error})") from None
