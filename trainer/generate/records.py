"""Builds the output's records from the input's, and from the answers to them."""

import base64
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from conf.errors import ConfigError
from trainer.data import formats
from trainer.data.cells import is_blank
from trainer.data.chats import Message
from trainer.data.formats import Columns
from trainer.data.media import Locator, Media
from trainer.data.media_options import NO_OPTIONS, MediaOptions
from trainer.data.rows import Row
from trainer.data.shards import Shard
from trainer.generate.answers import Answers
from trainer.generate.relocation import Relocator, data_uri
from trainer.generate.selection import best_responses, reason_to_drop, worst_response
from trainer.job import Job

Record = dict[str, Any]

_OF_ROWS = ("responses", "scores", "truncated", "pass_rate", "blind_pass_rate")
_OF_CONVERSATIONS = ("score", "pass_rate", "blind_pass_rate")
# A conversation's messages already hold what these say, or were sampled without it.
_PART_OF_PROMPT = (*formats.CHAT_COLUMNS, "objects", "tools", "enable_thinking")


class OutputRecords:
    """Joins the answers to the rows of the input files, which it reads again."""

    def __init__(self, job: Job, output: Path) -> None:
        """Raises ConfigError if an added column would replace one of the user's."""
        self.rows, self.data, self.settings = job.val_rows, job.config.data, job.config.generate
        self.agents, self.has_rewards = job.encoder.agents, bool(job.rewards)
        self.folder, self.is_text = output.parent, output.suffix.lower() == ".jsonl"
        prefix, settings = self.settings.column_prefix, self.settings
        is_earlier_output = all(prefix + name in self.rows.columns for name in ("responses", "truncated"))
        self._outdated = {prefix + name for name in _OF_ROWS if is_earlier_output}
        unused = {"blind_pass_rate": not settings.drop_blind, "responses": bool(settings.responses_key)}
        unused |= {"truncated": bool(settings.responses_key)}
        unused |= dict.fromkeys(("score", "scores", "pass_rate"), not self.has_rewards)
        names = _OF_CONVERSATIONS if settings.writes_conversations else _OF_ROWS
        self._added = {name: prefix + name for name in names if not unused.get(name)}
        if settings.responses_key and not settings.writes_conversations:
            self._outdated -= {f"{prefix}responses", f"{prefix}truncated"}
        if taken := sorted({*self._added.values()} & self.rows.columns - self._outdated):
            raise ConfigError(
                f"The output would replace the rows' own {' and '.join(taken)}. "
                f"Set generate.column_prefix, as in generate.column_prefix=new_{prefix}."
            )

    @property
    def shards(self) -> list[Shard]:
        return [shard for selection in self.rows.selections for shard in selection.source.shards]

    @property
    def new_columns(self) -> set[str]:
        """The columns whose types in the input files no longer apply."""
        rebuilt = {"messages", self.data.image_key, self.data.video_key, "tools", "rejected_response"}
        rebuilt |= {"reward_model", formats.FINAL_COLUMN}
        return {*self._added.values(), *(rebuilt if self.settings.writes_conversations else ())}

    def of(self, all_answers: Iterable[Answers]) -> Iterator[Record]:
        """Yields the records of the rows that are kept."""
        for answers in all_answers:
            if not reason_to_drop(answers, self.settings):
                row, (shard, index) = self.rows[answers.position], self.rows.in_file(answers.position)
                relocator = Relocator(Locator(shard.folders, self.data.download_timeout_s), self.folder)
                if self.settings.writes_conversations:
                    yield from self._conversations(row, answers, relocator)
                else:
                    own = self._relocated(row, shard, shard.record(index), relocator)
                    yield self._completed(own, row, answers, responses=answers.result.outputs, scores=answers.scores)

    def _completed(self, record: Record, row: Row, answers: Answers, **values: Any) -> Record:
        record = {name: cell for name, cell in record.items() if name not in self._outdated}
        if not (columns := Columns(record)).find("data_source"):  # It came from the input file's name.
            record["data_source"] = row.data_source
        values |= {name: getattr(answers, name) for name in ("truncated", "pass_rate", "blind_pass_rate")}
        return columns.record | {column: values[name] for name, column in self._added.items()}

    def _relocated(self, row: Row, shard: Shard, record: Record, relocator: Relocator) -> Record:
        """Returns a record as the file has it, apart from what would mean something else in the output."""
        parsed = {name: dict(cell) if isinstance(cell, dict) else cell for name, cell in record.items()}
        if cell := formats.find_answer(parsed, self.data.answer_key):
            stored = cell.holder[cell.name]
            if (answer := shard.read_answer(stored, cell.path)) is not stored:  # Such as a class label's name.
                cell.holder[cell.name], record = answer, parsed
        if not (row.images or row.videos):
            return record
        columns = Columns(record)
        has_img_tags = is_blank(columns.value(columns.named_by(self.data.image_key, formats.IMAGE_COLUMNS) or ""))
        in_prompt = {name: relocator.prompt(record[name], has_img_tags) for name in self._prompt_columns(record)}
        return record | in_prompt | {name: relocator.media(record[name]) for name in row.media_columns}

    def _prompt_columns(self, record: Record) -> list[str]:
        columns = Columns(record)
        prompt = columns.named_by(self.data.prompt_key, formats.PROMPT_COLUMNS)
        assert prompt
        further = ("history", "input") if prompt.strip().lower() == "instruction" else ("history",)
        return [prompt, *filter(None, map(columns.find, further))]

    def _conversations(self, row: Row, answers: Answers, relocator: Relocator) -> Iterator[Record]:
        """Yields a record in verl's SFT form for each kept response. Its prompt is the one that the model got."""
        in_prompt = self._prompt_columns(row.columns)
        rebuilt = {*_PART_OF_PROMPT, formats.FINAL_COLUMN}
        for key, usual in ((self.data.image_key, formats.IMAGE_COLUMNS), (self.data.video_key, formats.VIDEO_COLUMNS)):
            rebuilt |= {*usual} if key == usual[0] else {key.lower()}
        own = {name: cell for name, cell in row.columns.items() if name.strip().lower() not in rebuilt}
        own = {name: cell for name, cell in own.items() if name not in in_prompt} | {formats.FINAL_COLUMN: True}
        if self.agents and (names := self.agents.tool_names(row)):
            schemas = [schema for schema in self.agents.schemas if schema["function"]["name"] in names]
            own["tools"] = json.dumps(schemas, ensure_ascii=False)
        for index in best_responses(answers, self.settings):
            conversation = answers.conversations[index]
            assert conversation
            messages, images, videos = [], [], []
            if not conversation.reset_messages:
                videos = [self._video_entry(video, relocator) for video in row.videos]
                messages = row.messages
                images = list(map(self._image_entry, map(relocator.portable, row.images), row.options_of_images))
            images += (self._image_entry(base64.b64decode(picture), NO_OPTIONS) for picture in conversation.pictures)
            chat = self._chat([*messages, *conversation.messages], conversation.reset_messages or len(messages))
            record = {"messages": chat, self.data.image_key: images, **own}
            if videos:
                record[self.data.video_key] = videos
            self._keep_answer(record, row)
            if self.settings.output == "pairs" and (worst := worst_response(answers, index)) is not None:
                rejected = answers.conversations[worst]
                record["rejected_response"] = rejected and rejected.messages[0][1]
            yield self._completed(record, row, answers, score=answers.scores[index])

    def _chat(self, messages: list[Message], in_prompt: int) -> list[Record]:
        """Returns the messages in verl's form. An assistant's turn among the first `in_prompt` has no loss."""
        chat: list[Record] = [{"role": role, "content": text} for role, text in messages]
        given = [message for message in chat[:in_prompt] if message["role"] == "assistant"]
        if given and not self.is_text:  # The structs of a parquet column all have the same fields.
            for message in chat:
                message["loss"] = None
        for message in given:
            message["loss"] = False
        return chat

    def _keep_answer(self, record: Record, row: Row) -> None:
        """Puts the row's answer where it is looked for first, if `messages` would make another cell the answer."""
        if self.data.answer_key or row.answer is None:
            return
        cell = formats.find_answer(record, None)
        if not (cell and cell.holder[cell.name] is row.answer):
            fields = record.get("reward_model")
            record["reward_model"] = (fields if isinstance(fields, dict) else {}) | {"ground_truth": row.answer}

    def _image_entry(self, image: Media, options: MediaOptions) -> Any:
        if self.is_text:
            return {"image": _as_text(image), **_set(options)} if _set(options) else _as_text(image)
        is_path = isinstance(image, str)
        return {"bytes": None if is_path else image, "path": image if is_path else None, **_set(options)}

    def _video_entry(self, video: Any, relocator: Relocator) -> Record:
        parts = [_as_text(relocator.portable(part)) for part in video.media]
        return {"video": parts if video.fps else parts[0], **_set(video.options)}


def _as_text(media: Media) -> str:
    return media if isinstance(media, str) else data_uri(media)


def _set(options: MediaOptions) -> dict[str, float]:
    return {name: value for name, value in asdict(options).items() if value is not None}
