"""One problem, read from a record in any supported format."""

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

if TYPE_CHECKING:  # Rows and prompts do without `datasets`.
    from trainer.data.sources import Source

MAX_TEXT_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Row:
    number: int  # Among all loaded files, from 0, before filtering.
    where: str  # Its file and its number there, for messages.
    messages: list[Message]  # Each `<image>` or `<video>` stands for the next one.
    images: list[Media]
    videos: list[Video]
    answer: Any
    data_source: str
    set_name: str  # Names its validation metrics.
    extra_info: dict[str, Any]  # verl's column, over the columns that have no other use.
    columns: dict[str, Any]  # As the file has them, less those below.
    media_columns: dict[str, Any]


class RowReader:
    def __init__(self, config: DataConfig, box_extent: objects.BoxExtent) -> None:
        self.config = config
        self.box_extent = box_extent
        self.system_prompt = _text_or_file(config.system_prompt)

    def read(self, source: "Source", index: int, number: int, set_name: str | None, source_name: str) -> Row:
        config, record = self.config, source.record(index)
        prompt_column = formats.find_column(record, config.prompt_key, formats.PROMPT_COLUMNS)
        if prompt_column is None:
            raise BadRow(f"there is no prompt; set data.prompt_key to one of the columns {', '.join(record)}")
        messages, cells = self._chat(record[prompt_column], prompt_column, record.get("system"))
        media_columns = {}
        for kind, key, usual in (
            ("image", config.image_key, formats.IMAGE_COLUMNS),
            ("video", config.video_key, formats.VIDEO_COLUMNS),
        ):
            if column := formats.find_column(record, key, usual):
                cell = media_columns[column] = record.pop(column)
                cells[kind] += cell if isinstance(cell, list) else [cell] if cell else []
            messages = _with_placeholders(messages, kind, len(cells[kind]), prompt_column in formats.SWIFT_COLUMNS)

        locator = Locator(source.folder, config.download_timeout_s)
        images = [locator.locate(cell) for cell in cells["image"]]
        videos = [locate_video(cell, locator, record.get("fps") or config.video_fps) for cell in cells["video"]]
        place = self._answer_place(record, source)
        if record.get("objects"):
            messages = self._with_objects(messages, place, record["objects"], images)

        used = (prompt_column, "extra_info", "reward_model", "data_source")
        data_source = str(record.get("data_source") or source_name)
        return Row(
            number=number,
            where=where(source, index),
            messages=messages,
            images=images,
            videos=videos,
            answer=place[0][place[1]] if place else None,
            data_source=data_source,
            set_name=set_name or data_source,
            extra_info={name: value for name, value in record.items() if name not in used} | _extra_info(record),
            columns=record,
            media_columns=media_columns,
        )

    def _chat(self, cell: Any, column: str, system: Any) -> tuple[list[Message], dict[str, list[Any]]]:
        if isinstance(cell, str) and column in formats.SWIFT_COLUMNS:
            cell = _from_json_text(cell)
        if isinstance(cell, str):
            cell = [{"role": "user", "content": cell and _templated(cell, self.config.prompt_template)}]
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

    def _answer_place(self, record: dict[str, Any], source: "Source") -> tuple[dict[str, Any], str] | None:
        place = formats.answer_place(record, self.config.answer_key)
        answer = place[0][place[1]] if place else ""
        is_blank = (isinstance(answer, str) and not answer.strip()) or (
            isinstance(answer, float) and math.isnan(answer)
        )
        if is_blank and self.config.require_answer:
            raise BadRow("there is no answer; name its column in data.answer_key, or set data.require_answer=false")
        if place and source.has_text_answers and isinstance(answer, int | float):
            place[0][place[1]] = str(answer)
        return place

    def _with_objects(
        self, messages: list[Message], place: tuple[dict[str, Any], str] | None, cell: Any, images: list[Media]
    ) -> list[Message]:
        """The answer's placeholders come after the prompt's, and are filled in place."""
        answer = [place[0][place[1]]] if place and isinstance(place[0][place[1]], str) else []
        texts = [text for _, text in messages] + answer
        if not any(map(objects.PLACEHOLDER.search, texts)):
            return messages
        texts = objects.fill_objects(texts, cell, images, self.box_extent)
        if place and answer:
            place[0][place[1]] = texts.pop()
        return [(role, text) for (role, _), text in zip(messages, texts, strict=True)]


def where(source: "Source", index: int) -> str:
    return f"{source.label}, row {index}"


def _text_or_file(text: str | None) -> str | None:
    if not text or not text.endswith(".txt") or "\n" in text:
        return text
    try:
        return Path(text).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        kind = ResourceUnavailable if isinstance(error, FileNotFoundError) else ConfigError
        raise kind(f"Cannot read data.system_prompt={text}: {error}. Name a UTF-8 file, or give the text.") from None


def _templated(prompt: str, template: str | None) -> str:
    """A prompt that already has the template's wording, as slime's rows do, does not get it twice."""
    if not template:
        return prompt
    before, _, after = template.partition("{prompt}")
    if prompt.strip().startswith(before.strip()) and prompt.strip().endswith(after.strip()):
        return prompt
    return template.replace("{prompt}", prompt)


def _with_placeholders(messages: list[Message], kind: str, count: int, may_add: bool) -> list[Message]:
    found = sum(text.count(f"<{kind}>") for _, text in messages)
    if found == count:
        return messages
    if found > count or not may_add:
        raise BadRow(f"the prompt has {found} <{kind}> placeholders, but the row has {count} {kind}s (data.{kind}_key)")
    first = next(place for place, (role, _) in enumerate(messages) if role != "system")
    role, text = messages[first]
    return [*messages[:first], (role, f"<{kind}>" * (count - found) + text), *messages[first + 1 :]]


def _extra_info(record: dict[str, Any]) -> dict[str, Any]:
    cell = _from_json_text(record.get("extra_info"))
    return cell if isinstance(cell, dict) else {} if cell is None else {"extra_info": cell}


def _from_json_text(cell: Any) -> Any:
    """Nested columns whose fields differ between rows are often stored as JSON text."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    return cell
