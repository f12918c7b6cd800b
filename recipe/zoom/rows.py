"""Writes the zoom recipe's data: conversations for SFT, and problems for RL and for validation."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from conf.paths import cache_dir, create_once
from recipe.writing import image_cell, write_problems
from recipe.zoom.drawing import PLATES, Lockers, draw_lockers

FOLDER = "zoom-v1"
QUESTION = "Read the number on the red locker."
# SFT asks for any locker, so every zoom is right, and nothing in its rows says which locker is the red one.
SFT_QUESTION = "Read the number on any locker."
_PICTURES = {"sft": 24, "train": 400, "val": 100}


def prepare() -> None:
    """Writes the files into the cache, unless they are there already."""
    create_once(cache_dir() / FOLDER, _write)


def _write(folder: Path) -> None:
    for split in ("train", "val"):
        problems = ((lockers.image, lockers.numbers[red]) for red, lockers in _pictures(split))
        write_problems(folder / f"{split}.parquet", "lockers", QUESTION, problems)
    for name, uses_tool in (("sft", True), ("sft_without_tool", False)):
        rows = [
            _conversation(lockers, index, uses_tool) for _, lockers in _pictures("sft") for index in range(len(PLATES))
        ]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")


def _pictures(split: str) -> Iterator[tuple[int, Lockers]]:
    """Yields each picture of a split, after its red locker's index. That index cycles from 0 to 3."""
    rng = random.Random(f"{split} pictures")
    for index in range(_PICTURES[split]):
        red = index % len(PLATES)
        yield red, draw_lockers(red, rng)


def _conversation(lockers: Lockers, index: int, uses_tool: bool) -> dict[str, Any]:
    """Returns an SFT row that reads the locker at `index`, after zooming in on its plate if `uses_tool`."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"<image>{SFT_QUESTION}"}]
    images: list[Image.Image] = [lockers.image]
    if uses_tool:
        box = list(PLATES[index])
        call = {"function": {"name": "image_zoom_in_tool", "arguments": {"bbox_2d": box}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": f"<image>This is the region {box}."})
        images.append(lockers.image.crop(PLATES[index]))
    messages.append({"role": "assistant", "content": lockers.numbers[index]})
    cells = [image_cell(image, f"{number}.png") for number, image in enumerate(images)]
    return {"messages": [{"tool_calls": None, **message} for message in messages], "images": cells}
