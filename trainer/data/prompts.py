"""Turns a row into a prompt with the pretrained model's processor. This happens once per group."""

import copy
import hashlib
import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image
from tokenizers import AddedToken, normalizers

from conf.data_schema import DataConfig
from trainer.data.chat_template import Chat, ChatTemplate
from trainer.data.errors import BadRow
from trainer.data.images import decode_image, image_size
from trainer.data.resizing import Resizer
from trainer.data.rows import Row
from trainer.data.videos import Clip, decode_clip, plan_clip
from workers.batch import Prompt, VisionInput
from workers.models.families import Family
from workers.object_ref import ObjectRef
from workers.pixels import Normalization

# Unicode keeps these code points out of all text.
_BREAK = "\ufdd0\ufdef"
_BRACKETED = re.compile(r"<.+>|\[.+\]")  # Some tokenizers do not mark the headers of their turns as special.

# A prompt's text, and the number of tokens that its images add beyond one placeholder each.
LengthInputs = tuple[str, int]


class PromptEncoder:
    """Tokenizes rows and preprocesses their images and videos with the model's processor.

    Text in a row that spells a control token is tokenized as ordinary text. A tokenizer matches such tokens before it
    normalises, so the encoder puts a break inside each such text, and its copy of the tokenizer normalises the break
    away. Other added tokens, such as grounding markers, get their ids.
    """

    def __init__(self, processor: Any, family: Family, config: DataConfig) -> None:
        self.processor = copy.deepcopy(processor)
        self.family = family
        self.config = config
        self.tokenizer = self.processor.tokenizer
        self.template = ChatTemplate(self.processor, family, config)
        control_tokens = self._control_tokens()
        self.control_token_ids = frozenset(control_tokens)
        backend = self.tokenizer.backend_tokenizer
        # The fingerprint covers everything besides the row that a prompt's length depends on.
        parts = (transformers.__version__, processor.to_json_string(), processor.chat_template, backend.to_str())
        limits = (config.video_fps, config.max_video_frames, config.min_pixels, config.max_pixels)
        chat = (config.apply_chat_template_kwargs, config.response_prefix, sorted(control_tokens))
        self.fingerprint = hashlib.sha256(repr((parts, limits, chat)).encode()).hexdigest()

        steps = [normalizers.Replace(_BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        backend.no_truncation()
        backend.no_padding()
        for token in control_tokens.values():
            if token.normalized:  # It would be matched after the break is gone.
                edges = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
                backend.add_tokens([AddedToken(token.content, **edges, normalized=False, special=token.special)])
        self._control_text = re.compile("|".join(re.escape(token.content) for token in control_tokens.values()))
        self._image_token_ids = torch.tensor(family.placeholder_ids, dtype=torch.long)
        self._normalization = Normalization.of(processor.image_processor) if family.reads_images else Normalization()
        self._video_normalization = Normalization.of(processor.video_processor) if family.reads_video else None
        self.resizer = Resizer(self.processor, family, config)

    def lengths(self, inputs: list[LengthInputs]) -> list[int]:
        """Returns the prompt lengths that `encode` would give. The tokenizer spreads a batch over all cores."""
        texts = [text for text, _ in inputs]
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [len(encoding) + image_tokens for encoding, (_, image_tokens) in zip(encodings, inputs, strict=True)]

    def length_inputs(self, row: Row) -> LengthInputs:
        """Returns what `lengths` needs to measure a row's prompt, without decoding any image."""
        text = self._render(row)
        try:
            if row.videos:
                expansions = [self.resizer.video_text(plan_clip(video, self.config)) for video in row.videos]
                (text,), _ = self.processor.get_text_with_replacements([text], videos_replacements=expansions)
            counts = map(self.resizer.image_tokens, map(image_size, row.images), row.options_of_images)
            image_tokens = sum(counts) - len(row.images)
        except ValueError as error:
            raise BadRow(f"the model's processor rejects an image or video ({error})") from None
        return self.family.with_image_delimiters(self.processor, text), image_tokens

    def encode(
        self, row: Row, put_object: Callable[[np.ndarray], ObjectRef[np.ndarray]], images_from: Row | None = None
    ) -> Prompt:
        """Returns the row's prompt: its token ids, positions and images. The pixels go into the object store.

        If a second row is given, its images and videos replace this row's. They are resized to this row's sizes, so
        that only the pixels change.
        """
        text = self._render(row)
        clips = [plan_clip(video, self.config) for video in row.videos]
        if images_from:
            images, videos = self._substitute_media(row, clips, images_from)
        else:
            images, videos = list(map(decode_image, row.images)), list(map(decode_clip, row.videos, clips))
        media = self.resizer.image_arguments(images, row.options_of_images)
        media |= self.resizer.video_arguments(videos, clips)
        processed = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)

        modalities = [modality for _, own in row.messages for modality in row.split_at_placeholders(own)[1::2]]
        pieces = self.family.vision_inputs(processed, modalities) if modalities else []
        inputs = []
        for piece in pieces:
            array = piece.pixels.to(torch.uint8).contiguous().numpy()  # SmolVLM's padding turns them into floats.
            normalization = (piece.is_video and self._video_normalization) or self._normalization
            digest = hashlib.sha256(array.data)
            digest.update(repr(normalization).encode())
            key = f"{piece.grid}{digest.hexdigest()}"
            inputs.append(VisionInput(key, piece.grid, put_object(array), piece.time_step, normalization))
        token_ids = processed["input_ids"][0]
        image_mask = torch.isin(token_ids, self._image_token_ids)
        return Prompt(row.number, token_ids, image_mask, self.family.positions(image_mask, pieces), tuple(inputs))

    def decode(self, token_ids: list[int], keep_special: bool = False) -> str:
        """Returns the text of the tokens, for rewards and logs. This text is never tokenized again."""
        return self.tokenizer.decode(token_ids, skip_special_tokens=not keep_special)

    def render(self, row: Row) -> str:
        """Returns the prompt's text under the chat template, with one placeholder token for each image or video."""
        return self._render(row).replace(_BREAK, "")

    def prefill(self, row: Row) -> str:
        """Returns the start of the reply that the prompt already holds: the template's, then the response prefix."""
        return self.template.prefill(self._chat(row)).replace(_BREAK, "")

    def _render(self, row: Row) -> str:
        return self.template.render(self._chat(row))

    def _chat(self, row: Row) -> Chat:
        """Splits the row's messages at their placeholders, and puts a break inside each control token in them."""
        if row.videos and not self.family.reads_video:
            raise BadRow("this model family reads no video")
        if row.images and not self.family.reads_images:
            raise BadRow(f"the row has an image, and {self.family.label} reads only text; use a vision-language model")

        def escape(text: str) -> str:
            return self._control_text.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)

        return [(escape(role), list(map(escape, row.split_at_placeholders(text)))) for role, text in row.messages]

    def _control_tokens(self) -> dict[int, AddedToken]:
        """Returns the added tokens that delimit turns, end or pad a sequence, or mark images and videos, by id."""
        tokenizer, delimiters = self.tokenizer, " ".join(self.template.delimiters)
        named = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, *self.template.kind_of_token)
        return {
            token_id: token
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.content in named
            or token_id in self.family.placeholder_ids
            or re.fullmatch(self.family.control_tokens, token.content)
            or (token.content in delimiters and (token.special or _BRACKETED.fullmatch(token.content)))
        }

    def _substitute_media(self, row: Row, clips: list[Clip], donor: Row) -> tuple[list[Image], list[list[Image]]]:
        """Decodes the images and videos of `donor`, at the sizes and frame counts of those of `row`.

        They are repeated if `donor` has fewer than `row`.
        """
        sizes = [image_size(image)[::-1] for image in row.images]
        images = [decode_image(image).resize(size) for size, image in zip(sizes, itertools.cycle(donor.images))]
        videos = []
        for video, clip, donor_video in zip(row.videos, clips, itertools.cycle(donor.videos)):
            # The header's size is from before any rotation, so one frame is decoded for its size.
            size = decode_clip(video, replace(clip, indices=clip.indices[:1]))[0].size
            frames = decode_clip(donor_video, plan_clip(donor_video, self.config))
            picks = np.linspace(0, len(frames) - 1, len(clip.indices)).round().astype(int)
            videos.append([frames[pick].resize(size) for pick in picks])
        return images, videos
