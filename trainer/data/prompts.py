"""Turns a row into a prompt with the checkpoint's own processor: once per group."""

import copy
import hashlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers import normalizers

from trainer.data.images import BadRow, decode_image, image_size
from trainer.data.rows import PLACEHOLDER, Row
from workers.batch import Prompt, VisionInput
from workers.cluster.group import Shared
from workers.models.families import Family

# Unicode keeps these code points out of all text.
_BREAK = "\ufdd0\ufdef"


class PromptEncoder:
    """Special-token text inside a row stays text.

    A tokenizer matches special tokens before it normalises. So we put a break inside
    each one that a user wrote, and our copy of the tokenizer normalises the break away.
    """

    def __init__(self, processor: Any, family: Family) -> None:
        self.processor = copy.deepcopy(processor)
        self.family = family
        self.tokenizer = self.processor.tokenizer
        backend = self.tokenizer.backend_tokenizer
        steps = [normalizers.Replace(_BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special_text = re.compile("|".join(map(re.escape, [*special, self.processor.image_token])))

    def length(self, row: Row) -> int:
        """The length that `encode` would give, without decoding an image."""
        tokens = len(self.tokenizer(self._render(row), add_special_tokens=False, verbose=False)["input_ids"])
        if not row.images:
            return tokens
        try:
            counts = self.family.image_tokens(self.processor, [image_size(source) for source in row.images])
        except ValueError as error:
            raise BadRow(f"the model's processor rejects an image ({error})") from None
        return tokens - len(row.images) + sum(counts)

    def encode(self, row: Row, share: Callable[[np.ndarray], Shared[np.ndarray]]) -> Prompt:
        pictures = [decode_image(source) for source in row.images]
        processed = self.processor(
            text=[self._render(row)],
            images=[pictures] if pictures else None,
            add_special_tokens=False,
            return_tensors="pt",
        )
        images = []
        for pixels, grid in self.family.vision_inputs(processed) if pictures else []:
            array = pixels.contiguous().numpy()
            images.append(VisionInput(f"{grid}{hashlib.sha256(array.data).hexdigest()}", grid, share(array)))
        token_ids = processed["input_ids"][0]
        image_slots = token_ids == self.family.config.image_token_id
        positions = self.family.positions(image_slots, [image.grid for image in images])
        return Prompt(row.number, token_ids, image_slots, positions, tuple(images))

    def decode(self, token_ids: list[int]) -> str:
        """For rewards and people. The text is never encoded again."""
        return self.tokenizer.decode(token_ids, skip_special_tokens=True)

    def _render(self, row: Row) -> str:
        chat = [{"role": self._as_text(role), "content": self._content(text)} for role, text in row.messages]
        try:
            return self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise BadRow(f"the model's chat template rejects the prompt ({error})") from None

    def _content(self, text: str) -> list[dict[str, str]]:
        pieces = [piece for piece in re.split(f"({PLACEHOLDER})", text) if piece] or [""]
        return [
            {"type": "image"} if piece == PLACEHOLDER else {"type": "text", "text": self._as_text(piece)}
            for piece in pieces
        ]

    def _as_text(self, text: str) -> str:
        return self._special_text.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)
