"""Reads a record for SFT into a `Row`, whose prompt is the one that RL would get, and whose `target` is the rest."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Any

from conf.data_schema import DataConfig
from conf.episode_schema import KEY as MULTI_TURN
from conf.sft_schema import SFTConfig
from trainer.data import formats, objects
from trainer.data.cells import is_blank
from trainer.data.chats import Message, ParsedChat, apply_template, chat_entries
from trainer.data.conversations import Conversation, Reply, read_number, read_tools
from trainer.data.errors import BadRow
from trainer.data.formats import AnswerCell, Columns
from trainer.data.media import Media
from trainer.data.media_options import MediaOptions
from trainer.data.rows import Row, RowReader, is_final
from trainer.data.shards import Shard
from trainer.data.targets import Target, TargetTurn

RESPONSE_COLUMNS = ("response", "output", "completion")
# A reply shows no media, so such a tag in it is text. While the placeholders are matched, a noncharacter hides it.
_MEDIA_TAG_START, _HIDDEN = re.compile("<(?=(image|video|img)>)"), "\ufdd2"


@dataclass
class SplitConversation(Conversation):
    """A conversation whose last `turns` assistant turns, with the messages between them, are the target."""

    turns: int = 0
    tools: str | None = None
    enable_thinking: bool | None = None


class SupervisedRowReader(RowReader):
    """Reads the whole conversation as a prompt, which locates its media and fills its boxes, and then splits it."""

    def __init__(
        self,
        config: DataConfig,
        sft: SFTConfig,
        box_extent: objects.BoxExtent,
        has_episodes: bool,
        is_scored: bool,
        is_validation: bool,
    ) -> None:
        """With `is_scored` the model also answers the rows, so each needs an answer, and none needs a target."""
        own = replace(config, prompt_template=None, require_answer=config.require_answer and is_scored)
        super().__init__(own, box_extent, has_episodes)
        self.prompt_template, self.sft, self.is_scored = config.prompt_template, sft, is_scored
        self.is_validation = is_validation

    def _prompt_column(self, columns: Columns) -> str | None:
        """Prefers a whole chat to a `prompt` beside it, and also takes a field of a struct."""
        key = self.config.prompt_key
        if key == formats.PROMPT_COLUMNS[0] and (column := columns.find(*formats.CHAT_COLUMNS)):
            return column
        if "." in key and not columns.find(key) and (cell := formats.find_answer(columns.record, key)):
            columns.record[key] = cell.holder[cell.name]
            return key
        return super()._prompt_column(columns)

    def _read_chat(self, columns: Columns, column: str, shard: Shard) -> ParsedChat:
        chat, config, has_padding = SplitConversation(), self.config, shard.kind == "arrow"
        for entry in chat_entries(columns, column):
            chat.add(entry, has_padding)
        self._add_response_column(chat, columns, shard)
        # A reply before the last question is not that question's answer.
        last_round = itertools.takewhile(lambda message: message[0] != "user", reversed(chat.messages))
        chat.reply = next((text for role, text in last_round if role == "assistant"), None)
        start = self._choose_turns(chat)
        prompt, rest = chat.messages[:start], chat.messages[start:]
        if not any(text.strip() for role, text in prompt if role != "system"):
            raise BadRow("the prompt is empty")
        hidden = [(role, _MEDIA_TAG_START.sub(_HIDDEN, text) if role == "assistant" else text) for role, text in rest]
        chat.messages = apply_template(prompt, None if is_final(columns) else self.prompt_template) + hidden
        if not self.has_episodes:
            chat.tools = read_tools(columns.value(config.tools_key), has_padding)
        if (thinks := columns.value(config.enable_thinking_key)) is not None:
            chat.enable_thinking = bool(read_number(config.enable_thinking_key, thinks))
        return chat

    def _add_response_column(self, chat: Conversation, columns: Columns, shard: Shard) -> None:
        """Takes the last turn from a column. One that `data.response_key` names replaces the chat's own."""
        named = self.config.response_key
        has_reply = bool(chat.messages) and chat.messages[-1][0] == "assistant"
        if has_reply and not (chat.messages[-1][1].strip() or chat.replies[-1].calls):
            del chat.messages[-1], chat.replies[-1]
            has_reply = False
        keys = [named] if named else [] if has_reply else RESPONSE_COLUMNS
        cells = filter(None, (formats.find_answer(columns.record, key) for key in keys))
        if not (cell := next((cell for cell in cells if not is_blank(cell.holder[cell.name])), None)):
            if named and (has_reply or not self.is_validation):
                raise BadRow(
                    f"it has nothing in data.response_key={named}; its columns are {', '.join(columns.record)}"
                )
            return
        if has_reply:
            del chat.messages[-1], chat.replies[-1]
        value = cell.holder[cell.name]
        value = value if isinstance(value, str) else shard.read_answer(value, cell.path)  # It may be a class's number.
        if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):  # TRL's `completion`.
            for entry in value:
                chat.add(entry, shard.kind == "arrow")
        elif isinstance(value, str | int | float):
            chat.add_reply(str(value), Reply())
        else:
            raise BadRow(f"its {cell.path} is neither text nor a list of messages")

    def _choose_turns(self, chat: SplitConversation) -> int:
        """Gives each reply its weight, keeps those of the target, and returns the number of the prompt's messages.

        The target starts at the first turn that has loss or calls a tool. If the model is to answer the row with a
        single reply, it is the last turn, since that is what the reply is scored against.
        """
        roles = [role for role, _ in chat.messages]
        places = [index for index, role in enumerate(roles) if role == "assistant"]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
        replies = {
            place: replace(reply, weight=float(self.sft.turns == "all" or place > last_user))
            if reply.weight is None
            else reply
            for place, reply in zip(places, chat.replies, strict=True)
        }
        # A chat that ends in a question has lost its answer. Its history is not what the row is there to teach.
        is_open, is_one_reply = not places or roles[-1] == "user", self.is_scored and not self.has_episodes
        if is_one_reply and any(reply.calls for reply in (chat.replies if is_open else chat.replies[:-1])):
            raise BadRow(f"it calls a tool before its last reply, so to score it, set {MULTI_TURN}.tools")
        if is_open:
            if self.is_scored:
                return len(roles)
            if self.is_validation:
                raise BadRow(
                    "this validation row has no reply to take a loss on; set data.val_files=[], or name a reward in "
                    "reward.functions to score the model's own replies, or name a column in data.response_key"
                )
            raise BadRow("it does not end in an assistant's turn; name a column that has one in data.response_key")
        if not any(reply.weight for reply in replies.values()):
            raise BadRow("none of its assistant turns has loss")
        first = next(place for place, reply in replies.items() if reply.weight or reply.calls)
        start = places[-1] if is_one_reply else first
        chat.replies = [reply for place, reply in replies.items() if place >= start]
        chat.turns = len(chat.replies)
        if any(
            reply.weight and not (reply.calls or chat.messages[place][1].strip()) for place, reply in replies.items()
        ):
            raise BadRow("an assistant's turn is empty")
        return start

    def _fill_objects(
        self, messages: list[Message], answer_at: AnswerCell | None, cell: Any, images: list[tuple[Media, MediaOptions]]
    ) -> list[Message]:
        """An answer that is the last reply has that reply's boxes, and no further ones."""
        if not (answer_at and objects.PLACEHOLDER.search(messages[-1][1]) and messages[-1][0] == "assistant"):
            return super()._fill_objects(messages, answer_at, cell, images)
        messages = super()._fill_objects(messages, None, cell, images)
        if objects.PLACEHOLDER.search(str(answer_at.holder[answer_at.name])):
            answer_at.holder[answer_at.name] = messages[-1][1].replace(_HIDDEN, "<")
        return messages

    def _finish(self, row: Row, chat: ParsedChat) -> Row:
        assert isinstance(chat, SplitConversation)
        places = [index for index, (role, _) in enumerate(row.messages) if role == "assistant"]
        bounds = [*places[len(places) - chat.turns :], len(row.messages)]
        turns = []
        for reply, (start, end) in zip(chat.replies, itertools.pairwise(bounds), strict=False):
            answers = tuple(
                (role, tuple(row.split_at_placeholders(text))) for role, text in row.messages[start + 1 : end]
            )
            turns.append(
                TargetTurn(row.messages[start][1].replace(_HIDDEN, "<"), reply.calls, reply.weight or 0, answers)
            )
        if "video" in (kinds := _media_kinds(turns)):
            raise BadRow("a video follows an assistant's turn, where only images can")
        shown = len(row.images) - len(kinds)
        # What follows the last turn with loss changes no gradient.
        while turns and not turns[-1].weight:
            turns.pop()
        turns[-1:] = [replace(turn, observation=()) for turn in turns[-1:]]
        later = slice(shown, shown + len(_media_kinds(turns)))
        if any(options.sets_size for options in row.image_options[later]):
            raise BadRow("an image after an assistant's turn has a size of its own; resize the file instead")
        is_read = f"The column {self.config.tools_key} " if chat.tools else None
        return replace(
            row,
            messages=row.messages[: bounds[0]],
            images=row.images[:shown],
            image_options=row.image_options[:shown],
            warnings=tuple(text for text in row.warnings if not (is_read and text.startswith(is_read))),
            target=Target(tuple(turns), tuple(row.images[later]), chat.tools, chat.enable_thinking),
        )


def _media_kinds(turns: list[TargetTurn]) -> list[str]:
    return [kind for turn in turns for _, pieces in turn.observation for kind in pieces[1::2]]
