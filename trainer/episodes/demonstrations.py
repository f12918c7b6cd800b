"""Encodes a supervised row as the episode that RL would record, had the model sampled the row's own turns."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from conf.data_schema import DataConfig
from conf.errors import ConfigError
from trainer.data.agents import Agents
from trainer.data.chat_template import ChatTemplate
from trainer.data.conversations import as_json
from trainer.data.errors import BadRow
from trainer.data.images import decode_image, image_size
from trainer.data.media_options import NO_OPTIONS
from trainer.data.prompts import LengthInputs, PromptEncoder, PutObject
from trainer.data.reply_text import EMPTY_THOUGHT, ReplyWriter
from trainer.data.rows import Row
from trainer.data.targets import TargetTurn
from trainer.episodes.tokens import EMPTY_RESPONSE, with_inserted, with_sampled
from workers.batch import Prompt, Response
from workers.environments.messages import Message
from workers.models.families import Family

_TEMPLATES_KEPT = 256  # Every row may have tools of its own.
_ANY_IMAGE = Image.new("RGB", (1, 1))  # It stands for an image where only the text is needed.


@dataclass(frozen=True)
class Demonstration(Prompt):
    """A prompt together with the response that its row teaches."""

    response: Response = EMPTY_RESPONSE
    weights: np.ndarray | None = None  # float32 [response tokens]: each one's weight in the loss

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.row, self.token_ids, self.image_mask, self.positions, self.images)


class DemonstrationEncoder(PromptEncoder):
    """Encodes a row's prompt as RL does, and then its target turn by turn, so that no token spans two of them."""

    def __init__(
        self,
        processor: Any,
        family: Family,
        config: DataConfig,
        agents: Agents | None,
        stop_tokens: Sequence[int],
        ignores_empty_think: bool,
    ) -> None:
        """`stop_tokens` are those that the pretrained model declares, besides its tokenizer's."""
        super().__init__(processor, family, config, agents)
        self.options = {"stop_tokens": stop_tokens, "ignores_empty_think": ignores_empty_think}
        self.fingerprint += repr(self.options)
        self.ignores_empty_think = ignores_empty_think
        added = self.tokenizer.added_tokens_decoder
        stops = (token for token in (self.tokenizer.eos_token_id, *stop_tokens) if token in added)
        self._stops = {added[token].content: token for token in stops}
        if not self._stops:
            raise ConfigError("The model has no end-of-sequence token, so SFT could not teach it to stop. Set one.")
        self._row_template = functools.lru_cache(_TEMPLATES_KEPT)(self._make_row_template)
        self._writer = functools.lru_cache(_TEMPLATES_KEPT)(ReplyWriter)

    def length_inputs(self, row: Row) -> LengthInputs:
        """Returns what `lengths` needs to measure the whole conversation, without decoding any image."""
        assert row.target
        text, tokens = super().length_inputs(row)
        for turn in row.target.turns:
            _, closing, stop = self._texts(row, turn)
            tokens += len(self._sampled(row, turn))
            if turn.observation:
                rest = closing.lstrip() if closing.lstrip().startswith(stop) else closing
                rest = self.family.with_image_delimiters(self.processor, rest)
                tokens += self.lengths([(rest, -rest.startswith(stop))])[0]
        try:
            tokens += sum(self.resizer.image_tokens(image_size(image), NO_OPTIONS) - 1 for image in row.target.images)
        except ValueError as error:
            raise BadRow(f"the model's processor rejects an image ({error})") from None
        return text, tokens

    def encode(self, row: Row, put_object: PutObject, images_from: Row | None = None) -> Demonstration:
        assert row.target
        prompt, images = super().encode(row, put_object, images_from), map(decode_image, row.target.images)
        response, weights = EMPTY_RESPONSE, [np.zeros(0, np.float32)]
        for turn in row.target.turns:
            sampled, start = self._sampled(row, turn), len(response)
            response = with_sampled(response, sampled)
            if turn.observation:
                stop = int(sampled.token_ids[-1])
                observation = self.encode_observation(row, _messages(turn, images), stop, put_object)
                response = with_inserted(response, observation)
            weights.append(np.float32(turn.weight) * response.loss_mask[start:])
        return Demonstration(**vars(prompt), response=response, weights=np.concatenate(weights))

    def _sampled(self, row: Row, turn: TargetTurn) -> Response:
        """Returns a turn's tokens, up to the stop token. Only those with loss count as sampled."""
        text, _, stop = self._texts(row, turn)
        encoding = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        response = Response.sampled(
            [*encoding.ids, self._stops[stop]], np.zeros(len(encoding) + 1), [self._stops[stop]]
        )
        has_loss = np.full(len(response), turn.weight > 0)
        if self.ignores_empty_think and (thought := EMPTY_THOUGHT.match(text)):
            has_loss[: sum(end <= thought.end() for _, end in encoding.offsets)] = False
        return replace(response, loss_mask=has_loss)

    def _texts(self, row: Row, turn: TargetTurn) -> tuple[str, str, str]:
        """Returns a turn's text, what the template writes from there to the next turn, and the turn's stop token.

        That token is the one with which the template closes the turn, if an engine stops at it.
        """
        template = self._template_for(row)
        closing = self._writer(template).closing
        if turn.observation:
            messages = _messages(turn, itertools.repeat(_ANY_IMAGE))
            closing = template.render_observation(list(map(self._pieces, messages)))
        stop = next(filter(closing.lstrip().startswith, self._stops), next(iter(self._stops)))
        calls = json.loads(self._escape(as_json(turn.calls)))
        # Some data sets end each reply with the token's text, which would be taught letter by letter.
        text = turn.text.rstrip().removesuffix(stop) if turn.text.rstrip().endswith(stop) else turn.text
        return self._writer(template).write(self._escape(text), calls), closing, stop

    def _template_for(self, row: Row) -> ChatTemplate:
        template, target = super()._template_for(row), row.target
        return self._row_template(template, target.tools, target.enable_thinking) if target else template

    def _make_row_template(self, template: ChatTemplate, tools: str | None, thinks: bool | None) -> ChatTemplate:
        if thinks is not None:
            template = template.with_keywords(enable_thinking=thinks)
        return template.with_tools(json.loads(self._escape(tools))) if tools else template


def _messages(turn: TargetTurn, images: Iterator[Image.Image]) -> list[Message]:
    """Returns a turn's observation as an environment would give it, with the next of `images` at each placeholder."""
    return [
        Message(role, tuple(next(images) if index % 2 else piece for index, piece in enumerate(pieces)))
        for role, pieces in turn.observation
    ]
