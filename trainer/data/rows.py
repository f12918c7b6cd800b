"""Reads a record in any supported format into a `Row`."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conf.data_schema import DataConfig
from conf.errors import ConfigError, ResourceUnavailable
from trainer.data import formats, objects
from trainer.data.errors import BadRow
from trainer.data.formats import Message
from trainer.data.media import Locator, Media
from trainer.data.videos import Video, locate_video

if TYPE_CHECKING:  # Rows and prompts must be importable without `datasets`.
    from trainer.data.sources import Source

MAX_TEXT_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Row:
    """One dataset record in a common form: its chat, its media (located but not decoded) and its answer."""

    number: int  # The row's index among all loaded files, from 0, before filtering.
    where: str  # The row's file and its index there, for messages.
    messages: list[Message]  # Each `<image>` or `<video>` in them stands for the next image or video.
    images: list[Media]
    videos: list[Video]
    answer: Any
    data_source: str
    set_name: str  # The validation set's name in metric names.
    extra_info: dict[str, Any]  # The columns that have no other use, updated with verl's `extra_info` column.
    columns: dict[str, Any]  # The record as the file has it, without the media columns.
    media_columns: dict[str, Any]  # The image and video columns as the file has them.


class RowReader:
    """Builds rows from a source's records, following the column names and prompt settings of the data config."""

    def __init__(self, config: DataConfig, box_extent: objects.BoxExtent) -> None:
        self.config = config
        self.box_extent = box_extent
        self.system_prompt = _read_system_prompt(config.system_prompt)

    def read(self, source: "Source", index: int, number: int, set_name: str | None, source_name: str) -> Row:
        """Reads the record at `index` of the source, and raises BadRow if it cannot be used.

        A record without a `data_source` column gets `source_name` as its data source. `set_name` is the validation
        set that the row is reported under; if it is None, the data source is used.
        """
        config, record = self.config, source.record(index)
        prompt_column = formats.find_column(record, config.prompt_key, formats.PROMPT_COLUMNS)
        if prompt_column is None:
            raise BadRow(f"there is no prompt; set data.prompt_key to one of the columns {', '.join(record)}")
        messages, cells = self._read_chat(record[prompt_column], prompt_column, record.get("system"))
        media_columns = {}
        for kind, key, usual_columns in (
            ("image", config.image_key, formats.IMAGE_COLUMNS),
            ("video", config.video_key, formats.VIDEO_COLUMNS),
        ):
            if column := formats.find_column(record, key, usual_columns):
                cell = media_columns[column] = record.pop(column)
                if isinstance(cell, list):
                    cells[kind] += cell
                elif cell:
                    cells[kind].append(cell)
            messages = _match_placeholders(messages, kind, len(cells[kind]), prompt_column in formats.SWIFT_COLUMNS)

        locator = Locator(source.folder, config.download_timeout_s)
        images = [locator.locate(cell) for cell in cells["image"]]
        videos = [locate_video(cell, locator, record.get("fps") or config.video_fps) for cell in cells["video"]]
        answer_at = self._find_answer(record, source)
        if record.get("objects"):
            messages = self._fill_objects(messages, answer_at, record["objects"], images)

        used = (prompt_column, "extra_info", "reward_model", "data_source")
        data_source = str(record.get("data_source") or source_name)
        return Row(
            number=number,
            where=where(source, index),
            messages=messages,
            images=images,
            videos=videos,
            answer=answer_at[0][answer_at[1]] if answer_at else None,
            data_source=data_source,
            set_name=set_name or data_source,
            extra_info={name: value for name, value in record.items() if name not in used} | _extra_info(record),
            columns=record,
            media_columns=media_columns,
        )

    def _read_chat(self, cell: Any, column: str, system: Any) -> tuple[list[Message], dict[str, list[Any]]]:
        """Returns the prompt's messages, and the image and video cells that they hold inline, by kind.

        A final assistant message is dropped, and the system prompt is added if the chat has none.
        """
        if isinstance(cell, str) and column in formats.SWIFT_COLUMNS:
            cell = _from_json_text(cell)
        if isinstance(cell, str):
            cell = [{"role": "user", "content": cell and _apply_template(cell, self.config.prompt_template)}]
        messages, inline = formats.read_messages(cell)
        if messages[-1][0] == "assistant":
            messages.pop()
        if not any(text.strip() for role, text in messages if role != "system"):
            raise BadRow("the prompt is empty")
        text = "".join(text for _, text in messages)
        if len(text) > MAX_TEXT_CHARACTERS:
            raise BadRow(f"the prompt is over the limit of {MAX_TEXT_CHARACTERS:,} characters")
        try:
            text.encode()
        except UnicodeError:
            raise BadRow("the prompt has half of a surrogate pair, as when an emoji is cut in two") from None
        system = system if system and isinstance(system, str) else self.system_prompt
        if system and messages[0][0] != "system":
            messages.insert(0, ("system", system))
        return messages, inline

    def _find_answer(self, record: dict[str, Any], source: "Source") -> tuple[dict[str, Any], str] | None:
        """Returns the dictionary that holds the answer and its key there, or None if there is no answer.

        A numeric answer is turned into text, in place, if other rows of the source have text answers.
        """
        answer_at = formats.find_answer(record, self.config.answer_key)
        answer = answer_at[0][answer_at[1]] if answer_at else ""
        is_blank = (isinstance(answer, str) and not answer.strip()) or (
            isinstance(answer, float) and math.isnan(answer)
        )
        if is_blank and self.config.require_answer:
            raise BadRow("there is no answer; name its column in data.answer_key, or set data.require_answer=false")
        if answer_at and source.has_text_answers and isinstance(answer, int | float):
            answer_at[0][answer_at[1]] = str(answer)
        return answer_at

    def _fill_objects(
        self, messages: list[Message], answer_at: tuple[dict[str, Any], str] | None, cell: Any, images: list[Media]
    ) -> list[Message]:
        """Fills ms-swift's `<ref-object>` and `<bbox>` placeholders from the row's `objects` column.

        The column's names and boxes are used in order, first by the messages and then by the answer. It returns the
        filled messages, and changes the answer in place.
        """
        answer = [answer_at[0][answer_at[1]]] if answer_at and isinstance(answer_at[0][answer_at[1]], str) else []
        texts = [text for _, text in messages] + answer
        if not any(map(objects.PLACEHOLDER.search, texts)):
            return messages
        texts = objects.fill_objects(texts, cell, images, self.box_extent)
        if answer_at and answer:
            answer_at[0][answer_at[1]] = texts.pop()
        return [(role, text) for (role, _), text in zip(messages, texts, strict=True)]


def where(source: "Source", index: int) -> str:
    """Returns a row's file and index, as messages and validation results show them."""
    return f"{source.label}, row {index}"


def _read_system_prompt(text: str | None) -> str | None:
    """Returns the content of the file if `text` names a .txt file, and otherwise `text` itself."""
    if not text or not text.endswith(".txt") or "\n" in text:
        return text
    try:
        return Path(text).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        kind = ResourceUnavailable if isinstance(error, FileNotFoundError) else ConfigError
        raise kind(f"Cannot read data.system_prompt={text}: {error}. Name a UTF-8 file, or give the text.") from None


def _apply_template(prompt: str, template: str | None) -> str:
    """Applies `data.prompt_template`, unless the prompt already has the template's wording, as slime's rows do."""
    if not template:
        return prompt
    before, _, after = template.partition("{prompt}")
    if prompt.strip().startswith(before.strip()) and prompt.strip().endswith(after.strip()):
        return prompt
    return template.replace("{prompt}", prompt)


def _match_placeholders(messages: list[Message], kind: str, count: int, may_add: bool) -> list[Message]:
    """Returns the messages with exactly `count` `<image>` or `<video>` placeholders, or raises BadRow.

    If `may_add` is set, missing placeholders go at the start of the first message that is not the system prompt.
    """
    found = sum(text.count(f"<{kind}>") for _, text in messages)
    if found == count:
        return messages
    if found > count or not may_add:
        raise BadRow(f"the prompt has {found} <{kind}> placeholders, but the row has {count} {kind}s (data.{kind}_key)")
    first = next(index for index, (role, _) in enumerate(messages) if role != "system")
    role, text = messages[first]
    return [*messages[:first], (role, f"<{kind}>" * (count - found) + text), *messages[first + 1 :]]


def _extra_info(record: dict[str, Any]) -> dict[str, Any]:
    """Returns verl's `extra_info` column as a dictionary."""
    cell = _from_json_text(record.get("extra_info"))
    if cell is None:
        return {}
    return cell if isinstance(cell, dict) else {"extra_info": cell}


def _from_json_text(cell: Any) -> Any:
    """Parses a cell that holds JSON text, and returns any other cell unchanged.

    Nested columns whose fields differ between rows are often stored as JSON text.
    """
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    return cell
