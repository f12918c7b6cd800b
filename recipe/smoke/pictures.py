"""Draws the smoke test's problems: plain red or blue images of several sizes."""

from pathlib import Path

from PIL import Image

from conf.paths import cache_dir, create_once
from recipe.writing import write_problems


def prepare() -> None:
    """Writes the training and validation files into the cache, unless they are there already."""
    create_once(cache_dir() / "smoke-v1", _write)


def _write(folder: Path) -> None:
    for split, rows, height in (("train", 16, 64), ("val", 4, 96)):
        colours = ["red", "blue"] * (rows // 2)
        problems = ((Image.new("RGB", (64 + 8 * index, height), name), name) for index, name in enumerate(colours))
        write_problems(folder / f"{split}.parquet", "colours", "Red or blue?", problems)
