"""Reads a record in any supported format into a `Row`."""

import re
from dataclasses import dataclass
from typing import Any

from conf.data_schema import DataConfig
from conf.text_setting import text_or_file
from trainer.data import formats, objects
from trainer.data.cells import formatted_number_warnings, is_blank, parse_nested
from trainer.data.chats import Message, ParsedChat, apply_template, read_chat
from trainer.data.conversations import read_number
from trainer.data.errors import BadRow
from trainer.data.formats import AnswerCell, Columns
from trainer.data.media import Locator, Media, media_entries
from trainer.data.media_options import NO_OPTIONS, MediaOptions, read_options
from trainer.data.placeholders import match_placeholders, take_img_tags
from trainer.data.shards import Shard, Source
from trainer.data.targets import Target
from trainer.data.unread_columns import unread_extra_media, unread_media_column, unread_options, unsupported_columns
from trainer.data.videos import Video, locate_video

MAX_TEXT_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Row:
    """One dataset record in a common form: its chat, its media (located but not decoded) and its answer."""

    number: int  # The row's index among all loaded files, from 0, before filtering.
    where: str  # The row's file and its index there, for messages.
    messages: list[Message]  # `split_at_placeholders` finds the places of the images and videos in their text.
    images: list[Media]
    videos: list[Video]
    answer: Any
    data_source: str
    set_name: str  # The validation set's name in metric names.
    extra_info: dict[str, Any]  # The columns that have no other use, updated with verl's `extra_info` column.
    columns: dict[str, Any]  # The record as the file has it, without the media columns.
    media_columns: dict[str, Any]  # The image and video columns as the file has them; a list stored as text is parsed.
    image_options: tuple[MediaOptions, ...] = ()  # One for each image, or empty if none has options.
    warnings: tuple[str, ...] = ()  # What the row holds that has no effect.
    target: Target | None = None  # Under SFT, the rest of the conversation.

    @property
    def all_images(self) -> list[Media]:
        """The prompt's images, and then the target's."""
        return [*self.images, *(self.target.images if self.target else ())]

    @property
    def options_of_images(self) -> list[MediaOptions]:
        return list(self.image_options) or [NO_OPTIONS] * len(self.images)

    def split_at_placeholders(self, text: str) -> list[str]:
        """Splits a message into text, at even indices, and "image" or "video", at odd ones.

        Each placeholder stands for the row's next image or video. In a row without any, the tag is ordinary text.
        """
        kinds = "|".join(kind for kind, media in (("image", self.images), ("video", self.videos)) if media)
        return re.split(f"<({kinds})>", text) if kinds else [text]


class RowReader:
    """Builds rows from a source's records, following the column names and prompt settings of the data config."""

    def __init__(self, config: DataConfig, box_extent: objects.BoxExtent, has_episodes: bool = False) -> None:
        self.config, self.has_episodes = config, has_episodes
        self.box_extent = box_extent
        self.system_prompt = config.system_prompt and text_or_file(config.system_prompt, "data.system_prompt")
        if self.system_prompt and self.system_prompt != config.system_prompt:
            self.system_prompt = self.system_prompt.strip()

    def read(self, source: Source, index: int, number: int, set_name: str | None, source_name: str) -> Row:
        """Reads the record at `index` of the source, and raises BadRow if it cannot be used.

        A record without a `data_source` column gets `source_name` as its data source. `set_name` is the validation
        set that the row is reported under; if it is None, the data source is used.
        """
        config, (shard, index_in_shard) = self.config, source.locate(index)
        record = shard.record(index_in_shard)
        columns = Columns(record)
        prompt_column = self._prompt_column(columns)
        if prompt_column is None:
            raise BadRow(_no_prompt(record, config.prompt_key, shard.kind == "csv"))
        chat = self._read_chat(columns, prompt_column, shard)
        media_columns, entries = self._take_media(columns, chat.media)
        messages = self._complete_messages(chat.messages, columns, prompt_column, entries)
        answer_at = self._find_answer(record, shard, chat.reply)
        used = (prompt_column, "extra_info", "reward_model", "data_source")
        unused = {name: value for name, value in record.items() if name not in used}
        warnings = _unread_media_warnings(unused, answer_at, messages, entries)

        locator = Locator(shard.folders, config.download_timeout_s)
        image_options = tuple(read_options(entry, "image", warnings) for entry in entries["image"])
        images = [locator.locate(entry) for entry in entries["image"]]
        fps = columns.value("fps") or config.video_fps
        videos = [locate_video(item, read_options(item, "video", warnings), locator, fps) for item in entries["video"]]
        if boxes := parse_nested(columns.value("objects")):
            messages = self._fill_objects(messages, answer_at, boxes, list(zip(images, image_options, strict=True)))

        answer = answer_at.holder[answer_at.name] if answer_at else None
        warnings += unread_options(unused, answer, "\n".join(text for _, text in messages))
        data_source = str(columns.value("data_source") or source_name)
        own_info = _extra_info(record.get("extra_info"))
        extra_info = {name: record[name] for name in unused} | own_info
        if own_info and not any(entries.values()):
            warnings += unread_extra_media(own_info)
        if shard.kind == "csv":
            warnings += formatted_number_warnings(answer)
        row = Row(
            number=number,
            where=where(source, index),
            messages=messages,
            images=images,
            videos=videos,
            answer=answer,
            data_source=data_source,
            set_name=set_name or data_source,
            extra_info=extra_info,
            columns=record,
            media_columns=media_columns,
            image_options=image_options,
            warnings=(*warnings, *unsupported_columns(extra_info, self.has_episodes)),
        )
        return self._finish(row, chat)

    def _prompt_column(self, columns: Columns) -> str | None:
        return columns.named_by(self.config.prompt_key, formats.PROMPT_COLUMNS)

    def _read_chat(self, columns: Columns, column: str, shard: Shard) -> ParsedChat:
        return read_chat(columns, column)

    def _finish(self, row: Row, chat: ParsedChat) -> Row:
        """Lets a subclass complete the row with what its `_read_chat` found."""
        return row

    def _take_media(
        self, columns: Columns, inline: dict[str, list[Any]]
    ) -> tuple[dict[str, Any], dict[str, list[Any]]]:
        """Removes the media columns from the record. Returns them, and the entries by kind, those of `inline` first."""
        taken, entries = {}, dict(inline)
        for kind, key, usual_columns in (
            ("image", self.config.image_key, formats.IMAGE_COLUMNS),
            ("video", self.config.video_key, formats.VIDEO_COLUMNS),
        ):
            if column := columns.named_by(key, usual_columns):
                taken[column] = parse_nested(columns.record.pop(column))
                entries[kind] = inline[kind] + media_entries(taken[column])
            elif columns.record.get(key) is not None:  # It is blank.
                taken[key] = media_entries(columns.record.pop(key))
        return taken, entries

    def _complete_messages(
        self, messages: list[Message], columns: Columns, prompt_column: str, entries: dict[str, list[Any]]
    ) -> list[Message]:
        """Adds the template, the system prompt and missing placeholders. `<img>` tags are moved into `entries`."""
        if not any(text.strip() for role, text in messages if role != "system"):
            raise BadRow("the prompt is empty")
        _check_text("".join(text for _, text in messages))
        if not entries["image"]:
            messages, entries["image"] = take_img_tags(messages)
        if not is_final(columns):
            messages = apply_template(messages, self.config.prompt_template)
            own = columns.value(*formats.SYSTEM_COLUMNS)
            if (system := own if isinstance(own, str) else self.system_prompt) and messages[0][0] != "system":
                _check_text(system)
                messages = [("system", system), *messages]
        for kind, media in entries.items():
            messages = match_placeholders(messages, kind, len(media), prompt_column.lower() in formats.SWIFT_COLUMNS)
        return messages

    def _find_answer(self, record: dict[str, Any], shard: Shard, reply: str | None) -> AnswerCell | None:
        """Returns the place of the answer, which is the chat's final `reply` if no column has one."""
        answer_at = formats.find_answer(record, self.config.answer_key)
        if answer_at:
            answer_at.holder[answer_at.name] = shard.read_answer(answer_at.holder[answer_at.name], answer_at.path)
        elif reply and not self.config.answer_key:
            answer_at = AnswerCell({"reply": reply}, "reply", "reply")
        answer = answer_at.holder[answer_at.name] if answer_at else None
        # verl lists several accepted answers under `target`.
        if self.config.require_answer and (is_blank(answer) or answer == {"target": []}):
            raise BadRow("there is no answer; name its column in data.answer_key, or set data.require_answer=false")
        return answer_at

    def _fill_objects(
        self, messages: list[Message], answer_at: AnswerCell | None, cell: Any, images: list[tuple[Media, MediaOptions]]
    ) -> list[Message]:
        """Fills ms-swift's `<ref-object>` and `<bbox>` placeholders from the row's `objects` column.

        The column's names and boxes are used in order, first by the messages and then by the answer. It returns the
        filled messages, and changes the answer in place.
        """
        answer = answer_at.holder[answer_at.name] if answer_at else None
        texts = [text for _, text in messages] + ([answer] if isinstance(answer, str) else [])
        if not any(map(objects.PLACEHOLDER.search, texts)):
            return messages
        texts = objects.fill_objects(texts, cell, images, self.box_extent)
        if answer_at and isinstance(answer, str):
            answer_at.holder[answer_at.name] = texts.pop()
        return [(role, text) for (role, _), text in zip(messages, texts, strict=True)]


def is_final(columns: Columns) -> bool:
    """Returns whether a record says that its messages are already those that the model gets."""
    cell = columns.value(formats.FINAL_COLUMN)
    return cell is not None and bool(read_number(formats.FINAL_COLUMN, cell))


def where(source: Source, index: int) -> str:
    """Returns a row's file and index, as messages and validation results show them."""
    return f"{source.label}, row {index}"


def _no_prompt(record: dict[str, Any], key: str, is_csv: bool) -> str:
    names = formats.PROMPT_COLUMNS if key == formats.PROMPT_COLUMNS[0] else (key.lower(),)
    if any(name.lower() in names and cell is not None for name, cell in record.items()):
        return "the prompt is empty"
    title_fix = ", or remove any lines above the column names" * is_csv
    return f"there is no prompt; set data.prompt_key to one of the columns {', '.join(record)}{title_fix}"


def _check_text(text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise BadRow(f"the prompt is over the limit of {MAX_TEXT_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeError:
        raise BadRow("the prompt has half of a surrogate pair, as when an emoji is cut in two") from None


def _unread_media_warnings(
    unused: dict[str, Any], answer_at: AnswerCell | None, messages: list[Message], entries: dict[str, list[Any]]
) -> list[str]:
    """Returns warnings of media that the model will not see. Raises BadRow if the prompt also has its placeholder."""
    warnings = []
    candidates = {name: cell for name, cell in unused.items() if not answer_at or name != answer_at.path}
    for kind, media in entries.items():
        is_mentioned = not media and any(f"<{kind}>" in text for _, text in messages)
        if column := unread_media_column(candidates, kind, any(entries.values())):
            if is_mentioned:
                raise BadRow(f"the prompt has <{kind}>, but the row has no {kind}; set data.{kind}_key={column}")
            warnings.append(
                f"The column {column} seems to hold {kind}s, which the model does not see. "
                f"Set data.{kind}_key={column}, or list all of a row's {kind}s in the column {kind}s."
            )
        elif is_mentioned:
            warnings.append(f"<{kind}> is plain text in a row without {kind}s.")
    return warnings


def _extra_info(cell: Any) -> dict[str, Any]:
    """Returns verl's `extra_info` column as a dictionary."""
    cell = parse_nested(cell)
    if is_blank(cell):
        return {}
    return cell if isinstance(cell, dict) else {"extra_info": cell}
