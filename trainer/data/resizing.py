"""Gives images and videos to the model's processor at the sizes that the config and their own options ask for."""

import functools
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from transformers.video_utils import VideoMetadata

from conf.data_schema import DataConfig
from trainer.data.errors import BadRow
from trainer.data.images import MAX_PIXELS
from trainer.data.media_options import NO_OPTIONS, MediaOptions
from trainer.data.videos import Clip
from workers.models.families import Family

_KEEP_UINT8 = {"do_rescale": False, "do_normalize": False}


class Resizer:
    """Builds the processor's image and video arguments, and predicts the tokens that they become.

    The processor takes one set of limits for all images of a prompt, and one for its videos. So where an entry has its
    own, this class resizes that prompt's images or videos, and the processor does not.
    """

    def __init__(self, processor: Any, family: Family, config: DataConfig) -> None:
        self.processor = processor
        self.family = family
        # The user's limits hold for each frame. Without them, the model's video processor has its own.
        self._limits_frames = bool(config.max_pixels or config.min_pixels)
        self._token_side = family.vision.patch_size * family.merge_size
        self._default_tokens = functools.lru_cache(2**16)(lambda size: family.image_tokens(processor, [size])[0])

    def resized(self, size: tuple[int, int], options: MediaOptions = NO_OPTIONS, frames: int = 1) -> tuple[int, int]:
        """Returns the height and width at which the model sees an image, or each of a video's `frames` frames."""
        if not options.sets_size:
            return self.family.resized(self.processor, *size)
        if not self.family.has_dynamic_resolution:
            raise BadRow(f"{self.family.label} takes no size for one image; remove it, and set data.max_pixels")
        least, most = options.min_pixels, options.max_pixels
        if options.resized_height and options.resized_width:
            size, least, most = (round(options.resized_height), round(options.resized_width)), 1, float("inf")
        elif options.total_pixels:
            share = max(options.total_pixels / frames * self.family.vision.frames_per_patch, (least or 0) * 1.05)
            most = min(most or share, share)
        if max(least or 0, min(size[0] * size[1], most or 0)) > MAX_PIXELS or not min(size):
            raise BadRow(f"an image's or video's options ask for no pixels, or for more than {MAX_PIXELS:,}")
        return self.family.resized(self.processor, *size, least, most)

    def image_tokens(self, size: tuple[int, int], options: MediaOptions) -> int:
        """Returns how many tokens replace the placeholder of an image of this height and width."""
        if not options.sets_size:
            return self._default_tokens(size)
        height, width = self.resized(size, options)
        return height * width // self._token_side**2

    def box_extent(self, size: tuple[int, int], options: MediaOptions) -> tuple[int, int]:
        """Returns the coordinates that the model's bounding boxes give to an image's bottom and right edges."""
        return self.family.box_extent(*self.resized(size, options))

    def image_arguments(self, images: list[Image], options: list[MediaOptions]) -> dict[str, Any]:
        if not any(entry.sets_size for entry in options):
            return {"images": [images], "images_kwargs": dict(_KEEP_UINT8)} if images else {}
        resized = [
            image.resize(self.resized((image.height, image.width), entry)[::-1])
            for image, entry in zip(images, options, strict=True)
        ]
        return {"images": [resized], "images_kwargs": {"do_resize": False, **_KEEP_UINT8}}

    def video_arguments(self, videos: list[list[Image]], clips: list[Clip]) -> dict[str, Any]:
        """Each video is stacked as [frames, height, width, 3]."""
        resizes, stacked = self._resizes_frames(clips), []
        for frames, clip in zip(videos, clips, strict=True):
            size = (frames[0].height, frames[0].width)
            height, width = self.frame_size(size, clip) if resizes else size
            stacked.append(np.stack([np.asarray(frame.resize((width, height))) for frame in frames]))
        return {"videos": stacked, "videos_kwargs": _video_keywords(clips, not resizes)} if videos else {}

    def video_text(self, clip: Clip) -> str:
        """Returns the text that the processor puts in place of a video's placeholder."""
        resizes = self._resizes_frames([clip])
        size = self.frame_size(clip.size, clip) if resizes else clip.size
        return self.processor.replace_video_token(self._process_blank_video(size, clip, not resizes), 0)

    def _resizes_frames(self, clips: list[Clip]) -> bool:
        return self._limits_frames or any(clip.options.sets_size for clip in clips)

    def frame_size(self, size: tuple[int, int], clip: Clip) -> tuple[int, int]:
        """Returns the height and width at which the model sees the clip's frames."""
        if self._resizes_frames([clip]):
            return self.resized(size, clip.options, len(clip.indices))
        _, height, width = self._process_blank_video(size, clip, do_resize=True)["video_grid_thw"][0]
        return int(height) * self.family.vision.patch_size, int(width) * self.family.vision.patch_size

    def _process_blank_video(self, size: tuple[int, int], clip: Clip, do_resize: bool) -> Any:
        """Runs the video processor on meta tensors, so that no frame is decoded."""
        frames = torch.empty(len(clip.indices), 3, *size, device="meta")
        return self.processor.video_processor([frames], return_metadata=True, **_video_keywords([clip], do_resize))


def _video_keywords(clips: list[Clip], do_resize: bool) -> dict[str, Any]:
    metadata = [VideoMetadata(clip.total_frames, clip.fps, frames_indices=list(clip.indices)) for clip in clips]
    return {"video_metadata": metadata, "do_sample_frames": False, "do_resize": do_resize, **_KEEP_UINT8}
