"""Draws the quickstart's problems: one to four circles of one colour that do not touch."""

import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

from conf.paths import cache_dir, create_once
from recipe.writing import write_problems

FOLDER = "quickstart-v1"
SIDE = 256
QUESTION = "How many circles are in the picture? Answer with a number."
_COLOURS = ("red", "blue", "green", "orange", "purple", "black")


def prepare() -> None:
    """Writes the training and validation files into the cache, unless they are there already."""
    create_once(cache_dir() / FOLDER, _write)


def _write(folder: Path) -> None:
    for split, rows in (("train", 512), ("val", 100)):
        rng = random.Random(split)
        # Every count occurs equally often, so that a guess which ignores the image scores 0.25.
        counts = [1 + index % 4 for index in range(rows)]
        problems = ((draw_circles(count, rng), str(count)) for count in counts)
        write_problems(folder / f"{split}.parquet", "circles", QUESTION, problems)


def draw_circles(count: int, rng: random.Random) -> Image.Image:
    circles: list[tuple[int, int, int]] = []
    while len(circles) < count:
        radius = rng.randint(20, 32)
        x, y = (rng.randint(radius + 8, SIDE - radius - 8) for _ in range(2))
        if all(math.dist((x, y), other[:2]) > radius + other[2] + 12 for other in circles):
            circles.append((x, y, radius))
    image, colour = Image.new("RGB", (SIDE, SIDE), "white"), rng.choice(_COLOURS)
    for x, y, radius in circles:
        ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return image
