"""Reads videos, given as a file or as a list of frames with a frame rate. No other module imports PyAV."""

import contextlib
import math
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
from trainer.data.media_options import NO_OPTIONS, MediaOptions, number

_MIN_FRAMES = 4  # The default of the option `min_frames`.


@dataclass(frozen=True)
class Video:
    """A row's video, located but not decoded."""

    media: list[Media]  # The frames, or the one file.
    fps: float | None  # None for a file, whose header gives the frame rate.
    options: MediaOptions = NO_OPTIONS


@dataclass(frozen=True)
class Clip:
    """The frames of a video that are sampled for the model."""

    indices: tuple[int, ...]
    total_frames: int  # How many frames they were chosen from.
    fps: float
    size: tuple[int, int]  # Height and width.
    options: MediaOptions


def locate_video(cell: Any, options: MediaOptions, locator: Locator, default_fps: Any) -> Video:
    """Finds the file or the frames that a row's video cell refers to.

    `default_fps` applies to a list of frames whose cell gives no frame rate.
    """
    if isinstance(cell, dict):
        cell = cell.get("video") or cell.get("frames") or cell
    if not isinstance(cell, list):
        if options.sample_fps or options.raw_fps:
            raise BadRow("sample_fps and raw_fps describe a list of frames; for a video file, give fps")
        return Video([locator.locate(cell)], None, options)
    if not cell:
        raise BadRow("a video has no frames")
    fps = options.sample_fps or options.fps or number(default_fps, "fps")
    return Video([locator.locate(frame) for frame in cell], fps, options)


def plan_clip(video: Video, config: DataConfig) -> Clip:
    """Chooses evenly spaced frames of a video, from its headers and without decoding it."""
    options = video.options
    if video.fps is not None:
        sizes = [image_size(frame) for frame in video.media]  # Reading every header finds a bad frame early.
        total, fps, size = len(sizes), video.fps, sizes[0]
    else:
        with _opened(video.media[0]) as (container, stream):
            total = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
            fps, size = float(stream.average_rate or stream.guessed_rate or 0), (stream.height, stream.width)
        if not (total and fps and 0 < size[0] * size[1] <= MAX_PIXELS):
            raise BadRow(f"{describe(video.media[0], 'video')} has {total} frames of {size} at fps={fps}")
    first = math.ceil(min((options.video_start or 0) * fps, total))
    last = math.floor(min((options.video_end or math.inf) * fps, total - 1))
    if first >= last and (options.video_start or options.video_end):
        raise BadRow(f"video_start and video_end leave under two frames of a video of {total / fps:g} seconds")
    total = last - first + 1
    # The vision tower takes frames in pairs, so a clip has at least two.
    indices = np.linspace(first, last, max(_frame_count(video, total, fps, config), 2)).round().astype(int)
    if options.raw_fps:
        total, fps = max(round(total / fps * options.raw_fps), 1), options.raw_fps
    return Clip(tuple(indices.tolist()), total, fps, size, options)


def _frame_count(video: Video, total: int, fps: float, config: DataConfig) -> int:
    """Returns how many of `total` frames to sample. Under an entry's options, a file gives qwen-vl-utils' number."""
    options = video.options
    if options.nframes:
        if (count := round(options.nframes / 2) * 2) > total:
            raise BadRow(f"nframes={options.nframes:g} is more than the video's {total} frames")
        return count
    least = math.ceil((options.min_frames or 0) / 2) * 2
    most = min(int(options.max_frames // 2 * 2) if options.max_frames else max(config.max_video_frames, least), total)
    if video.fps is not None:
        return most
    wanted = total / fps * (options.fps or config.video_fps)
    if options.sets_sampling:
        return int(min(max(wanted, least or _MIN_FRAMES), most) // 2 * 2)
    return min(round(wanted), most)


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
