"""`Answers`: all that is kept of one row's responses until the output is written."""

import base64
import re
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from trainer.metrics.sampling import is_right
from trainer.metrics.validation import RowResult
from workers.batch import Response
from workers.turn import Turn

_MEDIA_TAG = re.compile("<(image|video|img)>")


@dataclass(frozen=True)
class Conversation:
    """A response as chat messages, in which `<image>` stands for the next picture."""

    messages: list[tuple[str, str]]  # Each message's role and text.
    pictures: list[str]  # PNG files in base64.
    reset_messages: int = 0  # How many of the messages are an environment's own prompt, in place of the row's.


@dataclass(frozen=True)
class Answers:
    """One row's responses and their scores. A response on which a reward failed has no score."""

    position: int  # Among the rows to answer.
    result: RowResult
    truncated: list[bool]
    lengths: list[int]  # In sampled tokens.
    # Only for SFT rows and pairs. A response is None if no row could hold it.
    conversations: list[Conversation | None]
    blind: RowResult | None = None  # The scores with another row's pictures.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        conversations = [own and Conversation(**own) for own in fields["conversations"]]
        results: dict[str, Any] = {name: fields[name] and RowResult(**fields[name]) for name in ("result", "blind")}
        results["conversations"] = conversations
        return cls(**fields | results)

    @property
    def scores(self) -> list[float | None]:
        return self.result.values.get("reward") or [None] * len(self.lengths)

    @property
    def right(self) -> list[bool]:
        return [value is not None and is_right(value) for value in accuracies(self.result)]

    @property
    def pass_rate(self) -> float | None:
        return _pass_rate(self.result)

    @property
    def blind_pass_rate(self) -> float | None:
        return _pass_rate(self.blind) if self.blind else None


def accuracies(result: RowResult) -> list[float | None]:
    """Returns each response's `acc`, or its score if the rewards give no `acc`."""
    return result.values.get("acc") or result.values.get("reward") or [None] * len(result.outputs)


def _pass_rate(result: RowResult) -> float | None:
    """Returns the mean accuracy, with each cut to the range from 0 to 1: some rewards give -1 for a wrong answer."""
    known = [min(max(value, 0.0), 1.0) for value in accuracies(result) if value is not None]
    return fmean(known) if known else None


def conversation_of(encoder: PromptEncoder, row: Row, response: Response, reset: Turn | None) -> Conversation | None:
    """Returns a response's messages. Each reply starts with what its prompt already held of it, such as `<think>`.

    It returns None if a turn is empty, or if an observation's text would be read as the place of a picture.
    """
    shown = [token for token in response.token_ids.tolist() if token not in encoder.control_token_ids]
    turns = response.turns or (Turn(encoder.decode(shown, keep_special=True)),)
    if not all(turn.text.strip() for turn in turns):
        return None
    prefill, chat = encoder.prefill(row), list(reset.observation if reset else ())
    for turn in turns:
        chat += [("assistant", (prefill + turn.text,)), *turn.observation]
    pictures = [part for _, parts in chat for part in parts if isinstance(part, bytes)]
    texts = ["".join(own for own in parts if isinstance(own, str)) for role, parts in chat if role != "assistant"]
    if pictures and not (reset or row.images):
        texts += (text for _, text in row.messages)
    if any(map(_MEDIA_TAG.search, texts)):
        return None
    messages = [(role, "".join(own if isinstance(own, str) else "<image>" for own in parts)) for role, parts in chat]
    encoded = [base64.b64encode(picture).decode() for picture in pictures]
    return Conversation(messages, encoded, len(reset.observation) if reset else 0)
