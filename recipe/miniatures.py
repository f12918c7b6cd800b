"""Creates each recipe's miniature: a few rows in the recipe's data format, and a tiny random model.

Each public function is the `data.prepare` of the miniature recipe that it is named for. An ordinary random model never
spells an answer, so all scores in a group would be equal and nothing would train. These models have whole answers as
single tokens, so some of their responses earn a reward.
"""

import base64
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

from conf.paths import cache_dir, create_once
from recipe.writing import write_problems
from workers.models.tiny import Shape, write_random_checkpoint

_SIDES = (3, 4)
_GEOMETRY = "How many sides has the shape? Think, then answer in \\boxed{}."
_GEOMETRY_ANSWERS = [f"\\boxed{{{sides}}}" for sides in _SIDES]
_SPOTS = ((8, 8, 40, 40), (44, 44, 76, 76))
_PHRASES = 54  # Each takes one of the 57 unused tokens in a tiny model's vocabulary.


def geo3k_qwen3vl_2b() -> None:
    def write(folder: Path) -> None:
        for split, count in (("train", 8), ("test", 2)):
            rows = [
                {"problem": f"<image>{_GEOMETRY}", "answer": answer, "images": [_data_uri(image)]}
                for image, answer in _polygons(count)
            ]
            pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}.parquet")

    _create("geo3k_qwen3vl_2b", "tiny_qwen3vl", _GEOMETRY_ANSWERS, write)


def geo3k_qwen3vl_30b() -> None:
    _create("geo3k_qwen3vl_30b", "tiny_qwen3vl_moe", _GEOMETRY_ANSWERS, _write_verl_rows)


def geo3k_qwen3vl_235b() -> None:
    _create("geo3k_qwen3vl_235b", "tiny_qwen3vl_moe", _GEOMETRY_ANSWERS, _write_verl_rows)


def chexone_qwen25vl_3b() -> None:
    regions = ["<|ref|>spot<|/ref|><|box|>({},{}),({},{})<|/box|>".format(*spot) for spot in _SPOTS]
    tasks = {  # By file: the task, its question, and the answer for each spot.
        "findings": ("Findings Generation", "Write the findings.", ["An upper opacity.", "A nodule at the base."]),
        "view": ("View Classification", "Which view is it, (A) AP or (B) PA?", ["(A)", "(B)"]),
        "phrase_grounding": ("Phrase Grounding", "Locate the spot.", regions),
    }

    def write(folder: Path) -> None:
        for file, (task, question, answers) in tasks.items():
            rows = _swift_rows(folder, f"{question} Reason, then answer in \\boxed{{}}.", answers)
            (folder / f"{file}.json").write_text(json.dumps([{**row, "task_name": task} for row in rows]))

    boxes = [f"\\boxed{{{answer}}}" for *_, answers in tasks.values() for answer in answers]
    _create("chexone_qwen25vl_3b", "tiny_qwen25vl", boxes, write)


def ui_qwen25vl_72b_lora() -> None:
    def write(folder: Path) -> None:
        targets = [json.dumps({"action": "click", "bbox": spot}) for spot in _SPOTS]
        (folder / "ui.json").write_text(json.dumps(_swift_rows(folder, "Press the button.", targets)))

    clicks = [f"<answer>click({left + 16}, {top + 16})</answer>" for left, top, *_ in _SPOTS]
    _create("ui_qwen25vl_72b_lora", "tiny_qwen25vl", clicks, write)


def _create(recipe: str, family: str, answers: list[str], write_rows: Callable[[Path], None]) -> None:
    """Writes a miniature's model and rows into the cache, unless they are there already."""

    def fill(folder: Path) -> None:
        phrases = (f"<think>Try {number}.</think>{answers[number % len(answers)]}" for number in range(_PHRASES))
        write_random_checkpoint(folder / "model", family, Shape(phrases=tuple(phrases)))
        write_rows(folder)

    create_once(cache_dir() / "miniatures-v1" / recipe, fill)


def _polygons(count: int) -> Iterator[tuple[Image.Image, str]]:
    """Yields images of a triangle or a square, each with its number of sides."""
    for index in range(count):
        image, sides = Image.new("RGB", (64 + 16 * index, 64), "white"), _SIDES[index % len(_SIDES)]
        ImageDraw.Draw(image).regular_polygon((32, 32, 24), sides, rotation=10 * index, outline="black")
        yield image, str(sides)


def _data_uri(image: Image.Image) -> str:
    image.save(encoded := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _write_verl_rows(folder: Path) -> None:
    for split, count in (("train", 8), ("test", 2)):
        write_problems(folder / f"{split}.parquet", "polygons", _GEOMETRY, _polygons(count))


def _swift_rows(folder: Path, question: str, answers: list[str]) -> list[dict[str, Any]]:
    """Returns two ms-swift rows for each spot, and writes the spots' images into `folder`."""
    rows = []
    for index, (spot, answer) in enumerate(zip(_SPOTS, answers, strict=True)):
        image = Image.new("L", (84, 84))
        ImageDraw.Draw(image).ellipse(spot, fill="white")
        image.save(folder / f"{index}.png")
        messages = [{"role": "user", "content": f"<image>{question}"}]
        rows.append({"messages": messages, "images": [f"{index}.png"], "solution": answer})
    return 2 * rows
