"""Draws the zoom recipe's pictures: four lockers, each with a number plate that is too small to read from afar."""

import random
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

SIDE = 1000
# The region around each locker's plate, as [x1, y1, x2, y2] in pixels.
PLATES = tuple((x, y, x + 30, y + 30) for y in (250, 750) for x in (250, 750))
_DIGIT_SIZE = 16  # A digit is 11 pixels high, and under 3 in the picture that the model gets.


@dataclass(frozen=True)
class Lockers:
    """A picture, and the number on each of its lockers in the order of `PLATES`."""

    image: Image.Image
    numbers: list[str]


def draw_lockers(red: int, rng: random.Random) -> Lockers:
    """Draws four lockers with different numbers. The one at index `red` is red, and the others are grey or blue."""
    numbers = [str(number) for number in rng.sample(range(10), len(PLATES))]
    image = Image.new("RGB", (SIDE, SIDE), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(_DIGIT_SIZE)
    for index, ((x1, y1, x2, y2), number) in enumerate(zip(PLATES, numbers, strict=True)):
        x, y = (x1 + x2) // 2, (y1 + y2) // 2
        half_width, half_height, shade = rng.randint(170, 220), rng.randint(190, 230), rng.randint(150, 200)
        colour = (shade + 50, 30, 30) if index == red else (shade, shade, shade + rng.randint(0, 50))
        draw.rectangle((x - half_width, y - half_height, x + half_width, y + half_height), colour, "black", 6)
        draw.rectangle((x1, y1, x2, y2), "white")
        draw.text((x + rng.randint(-3, 3), y + rng.randint(-3, 3)), number, "black", font, anchor="mm")
    return Lockers(image, numbers)
