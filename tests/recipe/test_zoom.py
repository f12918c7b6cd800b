"""The zoom recipe's rows and reward, and the whole recipe with the real model."""

import io
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from conf.paths import cache_dir
from recipe.zoom import rows
from recipe.zoom.drawing import PLATES, draw_lockers
from recipe.zoom.reward import compute_score
from tests.support.runs import Run

ACCURACY = "val-core/lockers/acc/mean@1"


def picture(cell):
    return Image.open(io.BytesIO(cell["bytes"]))


def red_lockers(image):
    """Returns the indices of the lockers that are red just beside their plates."""
    colours = [image.getpixel((x - 20, y)) for x, y, _, _ in PLATES]
    return [index for index, (red, green, _) in enumerate(colours) if red > green + 100]


def read_plate(crop):
    """Returns the digit whose ink, in other pictures, has the very shape of this plate's."""

    def ink(plate):
        dark = np.asarray(plate.convert("L")) < 255
        return dark[np.ix_(dark.any(1), dark.any(0))].tolist()

    known = [draw_lockers(0, random.Random(seed)) for seed in range(12)]
    plates = ((own.image.crop(box), number) for own in known for box, number in zip(PLATES, own.numbers, strict=True))
    return next(number for plate, number in plates if ink(plate) == ink(crop))


@pytest.fixture
def read(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOKONCE_CACHE", str(tmp_path))
    monkeypatch.setattr(rows, "_PICTURES", {"sft": 2, "train": 4, "val": 4})
    rows.prepare()
    return lambda name: pq.read_table(cache_dir() / rows.FOLDER / f"{name}.parquet").to_pylist()


def test_the_answer_is_on_the_red_locker_and_sft_does_not_give_its_place_away(read):
    problems = read("train") + read("val")
    assert len({row["images"][0]["bytes"] for row in problems}) == 8
    for index, row in enumerate(problems):
        image = picture(row["images"][0])
        assert red_lockers(image) == [index % 4]
        assert read_plate(image.crop(PLATES[index % 4])) == row["reward_model"]["ground_truth"]

    zooms = Counter()
    for row, control in zip(read("sft"), read("sft_without_tool"), strict=True):
        question, call, _, answer = row["messages"]
        box = tuple(call["tool_calls"][0]["function"]["arguments"]["bbox_2d"])
        whole, crop = map(picture, row["images"])
        assert crop.tobytes() == whole.crop(box).tobytes() and read_plate(crop) == answer["content"]
        assert [message["content"] for message in control["messages"]] == [question["content"], answer["content"]]
        zooms[row["images"][0]["bytes"], box] += 1
    assert list(zooms.values()) == [1] * 8


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("<tool_call>{}</tool_call>\nTool:This is the region [750, 250, 780, 280].\nAssistant:7", 1),
        ("7", 1),
        ("<tool_call>{}</tool_call>\nTool:This is the region [750, 250, 780, 280].\nAssistant:2", 0),
        ("<tool_call>7</tool_call>", 0),
        ("7 or 2", 0),
    ],
)
def test_only_the_last_turn_is_scored(text, score):
    assert compute_score(text, "7") == score


@pytest.mark.exhaustive
def test_the_real_model_learns_where_to_zoom(tmp_path):
    def accuracies(recipe):
        arguments = [
            f"recipe={recipe}",
            "device=cpu",
            "trainer.seed=2",
            f"trainer.default_local_dir={tmp_path / recipe}",
        ]
        subprocess.run([sys.executable, "-m", "trainer.main_ppo", *arguments], check=True)
        return [record[ACCURACY] for record in Run(tmp_path / recipe).metrics if ACCURACY in record]

    (after_sft, after_rl), (_, without_tool) = accuracies("zoom"), accuracies("zoom_without_tool")
    assert after_rl >= after_sft + 0.15
    assert after_rl >= without_tool + 0.3
    assert "image_zoom_in_tool" in (tmp_path / "zoom/report.html").read_text()
