"""Each recipe's miniature: a few rows in its own format, and a random model that can answer them.

A random model never spells an answer, so every group would tie and nothing would train. These have whole answers
as single tokens, and so score now and then.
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
_PHRASES = 54  # Of the 57 tokens that a tiny model has to spare.


def geo3k_qwen3vl_2b() -> None:
    def write(folder: Path) -> None:
        for split, count in (("train", 8), ("test", 2)):
            rows = [
                {"problem": f"<image>{_GEOMETRY}", "answer": answer, "images": [_data_uri(picture)]}
                for picture, answer in _polygons(count)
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
    def fill(folder: Path) -> None:
        phrases = (f"<think>Try {number}.</think>{answers[number % len(answers)]}" for number in range(_PHRASES))
        write_random_checkpoint(folder / "model", family, Shape(phrases=tuple(phrases)))
        write_rows(folder)

    create_once(cache_dir() / "miniatures-v1" / recipe, fill)


def _polygons(count: int) -> Iterator[tuple[Image.Image, str]]:
    for index in range(count):
        picture, sides = Image.new("RGB", (64 + 16 * index, 64), "white"), _SIDES[index % len(_SIDES)]
        ImageDraw.Draw(picture).regular_polygon((32, 32, 24), sides, rotation=10 * index, outline="black")
        yield picture, str(sides)


def _data_uri(picture: Image.Image) -> str:
    picture.save(encoded := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _write_verl_rows(folder: Path) -> None:
    for split, count in (("train", 8), ("test", 2)):
        write_problems(folder / f"{split}.parquet", "polygons", _GEOMETRY, _polygons(count))


def _swift_rows(folder: Path, question: str, answers: list[str]) -> list[dict[str, Any]]:
    """Two rows for each spot, whose picture is a file beside them."""
    rows = []
    for index, (spot, answer) in enumerate(zip(_SPOTS, answers, strict=True)):
        picture = Image.new("L", (84, 84))
        ImageDraw.Draw(picture).ellipse(spot, fill="white")
        picture.save(folder / f"{index}.png")
        messages = [{"role": "user", "content": f"<image>{question}"}]
        rows.append({"messages": messages, "images": [f"{index}.png"], "solution": answer})
    return 2 * rows
