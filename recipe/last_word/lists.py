"""Writes the recipe's problems: lists of five to eight different words."""

import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from conf.paths import cache_dir, create_once

FOLDER = "last-word-v1"
# No word is in both splits, so the model gains nothing by remembering words.
_WORDS = {
    "train": (
        "table river apple horse green window cloud paper stone music chair bread garden winter water house money "
        "light night road fire tree book door ship king milk rain snow bird fish gold salt wall glass train city moon "
        "hand ball"
    ),
    "val": (
        "star field summer dog cat island bridge sugar wood iron clock wind sand box cup lake farm school park red "
        "blue egg rice coat ring key map song leaf hill"
    ),
}


def prepare() -> None:
    """Writes the training and validation files into the cache, unless they are there already."""
    create_once(cache_dir() / FOLDER, _write)


def _write(folder: Path) -> None:
    for split, count in (("train", 512), ("val", 200)):
        rng = random.Random(split)
        rows = [_row(rng.sample(_WORDS[split].split(), rng.randint(5, 8))) for _ in range(count)]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}.parquet")


def _row(words: list[str]) -> dict[str, object]:
    return {
        "data_source": "last_word",
        "prompt": [{"role": "user", "content": f"Words: {', '.join(words)}\nWhat is the last word?"}],
        "reward_model": {"style": "rule", "ground_truth": words[-1]},
    }
