"""Keeps the request that ms-swift's code edits, and finds what it has added."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from workers.environments.answers import OBSERVATION_ROLES, InvalidAnswer, read_image, read_parts
from workers.environments.messages import EpisodeRow, Message
from workers.environments.rows import place_images, refuse_videos
from workers.environments.swift_classes import RolloutInferRequest
from workers.reward.results import shown

_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool", "tool_response": "tool"}


def edited_history(cause: str) -> InvalidAnswer:
    return InvalidAnswer(
        f"{cause}. LookOnce refuses an edited history: an episode is one sequence of tokens, so only new user and "
        "tool messages, with their images, may be appended."
    )


class SwiftChat:
    def __init__(self, row: EpisodeRow) -> None:
        self.row, context = row, row.context
        columns = {"solution": context.answer, "extra_info": context.extra_info, **context.all_columns}
        self.request: Any = RolloutInferRequest(
            messages=[{"role": role, "content": text} for role, text in context.messages],
            images=list(map(_as_swift_passes, context.images)),
            videos=list(context.videos),
            data_dict=columns,
            uuid=uuid.uuid4().hex,
        )
        self._mark()

    def prompt(self) -> tuple[Message, ...]:
        """Returns the whole chat, as a reset has left it."""
        refuse_videos(self.row)
        if not self.request.messages:
            raise InvalidAnswer("It left the prompt without a message.")
        return self._read(self.request.messages, self.request.images or [])

    def add_turn(self, text: str) -> None:
        self.request.messages.append({"role": "assistant", "content": text})
        self._mark()

    def check_history(self) -> None:
        """Raises InvalidAnswer if anything that the model has seen or written was changed."""
        if copy_containers(self.request.messages[: len(self._messages)]) != self._messages:
            raise edited_history("It changed an earlier message")
        images = (self.request.images or [])[: len(self._images)]
        if len(images) < len(self._images) or not all(map(self._is_same_image, images, self._images)):
            raise edited_history("It changed an earlier image")

    def observation(self) -> tuple[Message, ...]:
        """Returns what was appended since the model's turn."""
        self.check_history()
        if len(self.request.videos or ()) > len(self.row.context.videos) or self.request.audios:
            raise InvalidAnswer("It added a video or a sound. An observation can hold only text and images.")
        images = (self.request.images or [])[len(self._images) :]
        messages = self._read(self.request.messages[len(self._messages) :], images)
        if other := next((message.role for message in messages if message.role not in OBSERVATION_ROLES), None):
            raise edited_history(f"It wrote a message in the role of the {other}")
        return messages

    def _mark(self) -> None:
        self._messages, self._images = copy_containers([self.request.messages, self.request.images or []])

    def _is_same_image(self, one: Any, other: Any) -> bool:
        return one is other or one == other or read_image(one, self.row) == read_image(other, self.row)

    def _read(self, messages: Sequence[Any], images: Sequence[Any]) -> tuple[Message, ...]:
        for message in messages:
            if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
                raise InvalidAnswer(f'It added the message {shown(message)}. Add {{"role": "user", "content": ...}}.')
        read = [Message(_ROLES[item["role"]], read_parts(item.get("content"), self.row)) for item in messages]
        return place_images(read, [read_image(image, self.row) for image in images])


def copy_containers(value: Any) -> Any:
    """Copies nested lists and dicts, but not the pictures in them."""
    if isinstance(value, Mapping):
        return {key: copy_containers(item) for key, item in value.items()}
    return list(map(copy_containers, value)) if isinstance(value, list | tuple) else value


def _as_swift_passes(image: bytes | str) -> dict[str, Any]:
    if isinstance(image, bytes):
        return {"bytes": image, "path": None}
    return {"bytes": Path(image).read_bytes(), "path": image}
