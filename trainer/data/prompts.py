"""Turns a row into a prompt with the checkpoint's own processor: once per group."""

import copy
import functools
import hashlib
import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from jinja2 import TemplateError
from PIL.Image import Image
from tokenizers import normalizers
from transformers.video_utils import VideoMetadata

from conf.data_schema import DataConfig
from trainer.data.errors import BadRow
from trainer.data.images import decode_image, image_size
from trainer.data.rows import Row
from trainer.data.videos import Clip, decode_clip, plan_clip
from workers.batch import Prompt, VisionInput
from workers.models.families import Family
from workers.object_ref import ObjectRef
from workers.pixels import Normalization

# Unicode keeps these code points out of all text.
_BREAK = "\ufdd0\ufdef"
_PLACEHOLDER = re.compile("<(image|video)>")
_AS_BYTES = {"do_rescale": False, "do_normalize": False}

# A prompt's text, and the tokens that its images add to their placeholders.
Outline = tuple[str, int]


class PromptEncoder:
    """Special-token text inside a row stays text.

    A tokenizer matches special tokens before it normalises. So we put a break inside
    each one that a user wrote, and our copy of the tokenizer normalises the break away.
    """

    def __init__(self, processor: Any, family: Family, config: DataConfig) -> None:
        self.processor = copy.deepcopy(processor)
        self.family = family
        self.config = config
        self.tokenizer = self.processor.tokenizer
        backend = self.tokenizer.backend_tokenizer
        # Everything besides the row that its length depends on.
        parts = (transformers.__version__, processor.to_json_string(), processor.chat_template, backend.to_str())
        limits = (config.video_fps, config.max_video_frames, config.min_pixels, config.max_pixels)
        self.fingerprint = hashlib.sha256(repr((parts, limits)).encode()).hexdigest()

        steps = [normalizers.Replace(_BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        backend.no_truncation()
        backend.no_padding()
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special_text = re.compile("|".join(map(re.escape, [*special, self.processor.image_token])))
        video_ids = [family.config.video_token_id] if family.reads_video else []
        self._slot_ids = torch.tensor([family.config.image_token_id, *video_ids])
        self._image_tokens = functools.lru_cache(2**16)(lambda size: family.image_tokens(self.processor, [size])[0])
        self._normalization = Normalization.of(processor.image_processor)
        self._video_normalization = Normalization.of(processor.video_processor) if family.reads_video else None
        self.box_extent = functools.partial(family.box_extent, self.processor)

    def lengths(self, outlines: list[Outline]) -> list[int]:
        """The lengths that `encode` would give. In a batch, the tokenizer uses every core."""
        texts = [text for text, _ in outlines]
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [len(encoding) + image_tokens for encoding, (_, image_tokens) in zip(encodings, outlines, strict=True)]

    def meta_model(self, row: Row) -> Outline:
        """What a row's length follows from, found without decoding an image."""
        if row.videos and not self.family.reads_video:
            raise BadRow("this model family reads no video")
        text = self._render(row)
        try:
            if row.videos:
                expansions = [self._video_text(plan_clip(video, self.config)) for video in row.videos]
                (text,), _ = self.processor.get_text_with_replacements([text], videos_replacements=expansions)
            image_tokens = sum(self._image_tokens(image_size(image)) - 1 for image in row.images)
        except ValueError as error:
            raise BadRow(f"the model's processor rejects an image or video ({error})") from None
        return text, image_tokens

    def encode(
        self, row: Row, share: Callable[[np.ndarray], ObjectRef[np.ndarray]], pictures_of: Row | None = None
    ) -> Prompt:
        """Another row's pictures are scaled to this one's, so that nothing changes but the pixels."""
        clips = [plan_clip(video, self.config) for video in row.videos]
        if pictures_of:
            images, videos = self._borrowed(row, clips, pictures_of)
        else:
            images, videos = list(map(decode_image, row.images)), list(map(decode_clip, row.videos, clips))
        media: dict[str, Any] = {"images": [images], "images_kwargs": dict(_AS_BYTES)} if images else {}
        if videos:
            media |= {"videos": list(map(self._frames, videos)), "videos_kwargs": self._video_options(clips)}
        processed = self.processor(text=[self._render(row)], add_special_tokens=False, return_tensors="pt", **media)

        kinds = [kind for _, text in row.messages for kind in _PLACEHOLDER.findall(text)]
        pieces, inputs = self.family.vision_inputs(processed, kinds) if kinds else [], []
        for piece in pieces:
            array = piece.pixels.to(torch.uint8).contiguous().numpy()  # SmolVLM's padding turns them into floats.
            normalization = (piece.is_video and self._video_normalization) or self._normalization
            digest = hashlib.sha256(array.data)
            digest.update(repr(normalization).encode())
            key = f"{piece.grid}{digest.hexdigest()}"
            inputs.append(VisionInput(key, piece.grid, share(array), piece.time_step, normalization))
        token_ids = processed["input_ids"][0]
        slots = torch.isin(token_ids, self._slot_ids)
        return Prompt(row.number, token_ids, slots, self.family.positions(slots, pieces), tuple(inputs))

    def decode(self, token_ids: list[int], keep_special: bool = False) -> str:
        """For rewards and people. The text is never encoded again."""
        return self.tokenizer.decode(token_ids, skip_special_tokens=not keep_special)

    def render(self, row: Row) -> str:
        """The prompt under the chat template, with one placeholder a picture."""
        return self._render(row).replace(_BREAK, "")

    def _render(self, row: Row) -> str:
        chat = [{"role": self._as_text(role), "content": self._content(text)} for role, text in row.messages]
        try:
            # The tokenizer's method gives the processor's text in a fraction of the time.
            return self.tokenizer.apply_chat_template(
                chat, chat_template=self.processor.chat_template, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise BadRow(f"the model's chat template rejects the prompt ({error})") from None

    def _content(self, text: str) -> list[dict[str, str]]:
        return [
            {"type": piece} if place % 2 else {"type": "text", "text": self._as_text(piece)}
            for place, piece in enumerate(_PLACEHOLDER.split(text))
            if piece or not text
        ]

    def _as_text(self, text: str) -> str:
        return self._special_text.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)

    @property
    def _limits_frames(self) -> bool:
        """The user's pixel limits hold for each frame. Without any, the checkpoint's video processor resizes."""
        return bool(self.config.max_pixels or self.config.min_pixels)

    def _frame_size(self, height: int, width: int) -> tuple[int, int]:
        return self.family.resized(self.processor, height, width) if self._limits_frames else (height, width)

    def _borrowed(self, row: Row, clips: list[Clip], lender: Row) -> tuple[list[Image], list[list[Image]]]:
        """The lender's images and videos, repeated if it has fewer than the row."""
        sizes = [image_size(image)[::-1] for image in row.images]
        images = [decode_image(image).resize(size) for size, image in zip(sizes, itertools.cycle(lender.images))]
        videos = []
        for own, clip, video in zip(row.videos, clips, itertools.cycle(lender.videos)):
            size = decode_clip(own, replace(clip, indices=clip.indices[:1]))[0].size  # Once upright.
            frames = decode_clip(video, plan_clip(video, self.config))
            picks = np.linspace(0, len(frames) - 1, len(clip.indices)).round().astype(int)
            videos.append([frames[pick].resize(size) for pick in picks])
        return images, videos

    def _frames(self, frames: list[Image]) -> np.ndarray:
        """[frames, height, width, 3]."""
        height, width = self._frame_size(frames[0].height, frames[0].width)
        return np.stack([np.asarray(frame.resize((width, height))) for frame in frames])

    def _video_options(self, clips: list[Clip]) -> dict[str, Any]:
        metadata = [VideoMetadata(clip.total_frames, clip.fps, frames_indices=list(clip.indices)) for clip in clips]
        resizes = not self._limits_frames
        return {"video_metadata": metadata, "do_sample_frames": False, "do_resize": resizes, **_AS_BYTES}

    def _video_text(self, clip: Clip) -> str:
        """What replaces a video's placeholder, found by running the processor on frames that have a shape only."""
        frames = torch.empty(len(clip.indices), 3, *self._frame_size(*clip.size), device="meta")
        processed = self.processor.video_processor([frames], return_metadata=True, **self._video_options([clip]))
        return self.processor.replace_video_token(processed, 0)
