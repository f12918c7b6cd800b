"""One problem, read from a record in verl's format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.schema import DataConfig
from trainer.data.images import BadRow, ImageSource, image_source

PLACEHOLDER = "<image>"


@dataclass(frozen=True)
class Row:
    number: int  # Among all loaded files, from 0, before filtering.
    where: str  # Its file and its number there, for messages.
    messages: list[tuple[str, str]]  # Role and text; each PLACEHOLDER stands for the next image.
    images: list[ImageSource]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]


def parse_row(record: dict[str, Any], number: int, where: str, data_folder: Path, config: DataConfig) -> Row:
    if config.prompt_key not in record:
        raise BadRow(f"there is no column {config.prompt_key}; set data.prompt_key to one of {', '.join(record)}")
    messages = _messages(record[config.prompt_key])
    cells = record.get(config.image_key) or []
    images = [image_source(cell, data_folder) for cell in (cells if isinstance(cells, list) else [cells])]
    placeholders = sum(text.count(PLACEHOLDER) for _, text in messages)
    if placeholders != len(images):
        raise BadRow(
            f"the prompt has {placeholders} {PLACEHOLDER} placeholders, "
            f"but the column {config.image_key} (data.image_key) has {len(images)} images"
        )
    reward_model = record.get("reward_model")
    if not isinstance(reward_model, dict) or reward_model.get("ground_truth") is None:
        raise BadRow("there is no answer in reward_model.ground_truth")
    return Row(
        number=number,
        where=where,
        messages=messages,
        images=images,
        data_source=str(record.get("data_source") or "unknown"),
        ground_truth=reward_model["ground_truth"],
        extra_info=record.get("extra_info") or {},
    )


def _messages(cell: Any) -> list[tuple[str, str]]:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and isinstance(item.get("role"), str) and isinstance(item.get("content"), str)

    if not isinstance(cell, list) or not cell or not all(map(is_message, cell)):
        raise BadRow("the prompt is not a list of messages, each with a role and text content")
    return [(message["role"], message["content"]) for message in cell]
