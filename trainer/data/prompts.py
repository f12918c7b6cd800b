"""Turns a row into a prompt with the pretrained model's processor. This happens once per group."""

import copy
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image
from tokenizers import AddedToken, normalizers

from conf.data_schema import DataConfig
from trainer.data.agents import Agents
from trainer.data.chat_template import Chat, ChatTemplate
from trainer.data.errors import BadRow
from trainer.data.images import decode_image, image_size
from trainer.data.media_options import NO_OPTIONS
from trainer.data.resizing import Resizer
from trainer.data.rows import Row
from trainer.data.videos import Clip, decode_clip, plan_clip
from workers.batch import Prompt, VisionInput
from workers.environments.messages import Message
from workers.models.families import Family
from workers.object_ref import ObjectRef
from workers.pixels import Normalization

# Unicode keeps these code points out of all text.
_BREAK = "\ufdd0\ufdef"
_BRACKETED = re.compile(r"<.+>|\[.+\]")  # Some tokenizers do not mark the headers of their turns as special.
_TOOL_TAG = re.compile("</?tool_(call|response)>")

# A prompt's text, and the number of tokens that its images add beyond one placeholder each.
LengthInputs = tuple[str, int]
PutObject = Callable[[np.ndarray], ObjectRef[np.ndarray]]


class PromptEncoder:
    """Tokenizes rows and preprocesses their images and videos with the model's processor.

    Text in a row that spells a control token is tokenized as ordinary text. A tokenizer matches such tokens before it
    normalises, so the encoder puts a break inside each such text, and its copy of the tokenizer normalises the break
    away. Other added tokens, such as grounding markers, get their ids.
    """

    def __init__(self, processor: Any, family: Family, config: DataConfig, agents: Agents | None = None) -> None:
        """`agents` is given if the job has episodes."""
        self.processor = copy.deepcopy(processor)
        self.agents = agents
        self.options: dict[str, Any] = {}  # A subclass's further arguments, with which a worker builds its own.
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
        chat = (
            config.apply_chat_template_kwargs,
            config.response_prefix,
            sorted(control_tokens),
            *filter(None, [agents]),
        )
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
        self._templates: dict[tuple[str, ...], ChatTemplate] = {(): self.template}  # By the tools that they offer.
        self._template_offering(tuple(schema["function"]["name"] for schema in agents.schemas) if agents else ())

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

    def encode(self, row: Row, put_object: PutObject, images_from: Row | None = None) -> Prompt:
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
        modalities = [modality for _, own in row.messages for modality in row.split_at_placeholders(own)[1::2]]
        return self._process(row, text, media, modalities, put_object)

    def encode_messages(self, row: Row, messages: Sequence[Message], put_object: PutObject) -> Prompt:
        """Returns the prompt that an environment gave in place of the row's."""
        text = self._template_for(row).render(list(map(self._pieces, messages)))
        return self._process_messages(row, text, messages, put_object)

    def encode_observation(
        self, row: Row, messages: Sequence[Message], stop_token: int | None, put_object: PutObject
    ) -> Prompt:
        """Returns the tokens between two turns of the model, with positions from 0.

        They close the turn, as far as the `stop_token` that it ended in, if any, has not.
        """
        text = self._template_for(row).render_observation(list(map(self._pieces, messages)))
        stop = None if stop_token is None else self.tokenizer.added_tokens_decoder.get(stop_token)
        if not (stop and text.lstrip().startswith(stop.content)):
            return self._process_messages(row, text, messages, put_object)
        # The token is removed afterwards, since a tokenizer may treat the start of a text differently.
        whole = self._process_messages(row, text.lstrip(), messages, put_object)
        rest = whole.token_ids[1:].clone(), whole.image_mask[1:].clone(), whole.positions[:, 1:] - 1
        return Prompt(row.number, *rest, whole.images)

    def _process_messages(self, row: Row, text: str, messages: Sequence[Message], put_object: PutObject) -> Prompt:
        images = [part for message in messages for part in message.parts if not isinstance(part, str)]
        media = self.resizer.image_arguments(images, [NO_OPTIONS] * len(images))
        try:
            return self._process(row, text, media, ["image"] * len(images), put_object)
        except ValueError as error:
            raise BadRow(f"the model's processor rejects an image ({error})") from None

    def _process(
        self, row: Row, text: str, media: dict[str, Any], modalities: list[str], put_object: PutObject
    ) -> Prompt:
        """Runs the processor on a rendered text. `modalities` has "image" or "video" for each of its placeholders."""
        processed = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)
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

    def encode_text(self, text: str) -> list[int]:
        """Returns the tokens of a user's text, in which a control token is ordinary text."""
        return self.tokenizer.backend_tokenizer.encode(self._escape(text), add_special_tokens=False).ids

    def decode(self, token_ids: list[int], keep_special: bool = False) -> str:
        """Returns the text of the tokens, for rewards and logs. This text is never tokenized again."""
        return self.tokenizer.decode(token_ids, skip_special_tokens=not keep_special)

    def render(self, row: Row) -> str:
        """Returns the prompt's text under the chat template, with one placeholder token for each image or video."""
        return self._render(row).replace(_BREAK, "")

    def prefill(self, row: Row) -> str:
        """Returns the start of the reply that the prompt already holds: the template's, then the response prefix."""
        return self._template_for(row).prefill(self._chat(row)).replace(_BREAK, "")

    def _render(self, row: Row) -> str:
        return self._template_for(row).render(self._chat(row))

    def _template_for(self, row: Row) -> ChatTemplate:
        return self._template_offering(self.agents.tool_names(row) if self.agents else ())

    def _template_offering(self, names: tuple[str, ...]) -> ChatTemplate:
        if self.agents and names not in self._templates:
            schemas = [schema for schema in self.agents.schemas if schema["function"]["name"] in names]
            escaped = json.loads(self._escape(json.dumps(schemas, ensure_ascii=False)))
            self._templates[names] = self.template.with_tools(escaped)
        return self._templates[names]

    def _escape(self, text: str) -> str:
        return self._control_text.sub(_broken, text)

    def _pieces(self, message: Message) -> tuple[str, list[str]]:
        """Returns an environment's message as a `Chat` has it. Only its image parts become placeholders."""
        pieces = [""]
        for part in message.parts:
            if isinstance(part, str):
                pieces[-1] += part
            elif self.family.reads_images:
                pieces += ["image", ""]
            else:
                raise BadRow(f"there is an image, and {self.family.label} reads only text")
        pieces[::2] = map(self._escape, pieces[::2])
        if message.role == "tool":  # The template puts these tags around it, so it must not close them itself.
            pieces[::2] = (_TOOL_TAG.sub(_broken, text) for text in pieces[::2])
        return message.role, pieces

    def _chat(self, row: Row) -> Chat:
        """Splits the row's messages at their placeholders, and puts a break inside each control token in them."""
        if row.videos and not self.family.reads_video:
            raise BadRow("this model family reads no video")
        if row.images and not self.family.reads_images:
            raise BadRow(f"the row has an image, and {self.family.label} reads only text; use a vision-language model")
        escape = self._escape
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


def _broken(token: re.Match[str]) -> str:
    return token[0][0] + _BREAK + token[0][1:]
