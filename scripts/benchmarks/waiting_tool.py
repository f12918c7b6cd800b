"""The environment of the episodes' benchmark. Its processes import this, so it imports nothing heavy."""

import random
import time
from typing import Any

from PIL import Image

SHORTEST_S, LONGEST_S, SIDE = 0.1, 2.0, 128


class WaitingTool:
    """Answers each turn but the last with a new picture, after a random time, which is also its reward."""

    def __init__(self, row: dict[str, Any], waits: bool, turns: int) -> None:
        self.waits, self.turns_left = waits, turns

    def step(self, text: str) -> tuple[list[dict[str, Any]], float, bool]:
        self.turns_left -= 1
        if not self.turns_left:
            return [], 0.0, True
        time.sleep(seconds := random.uniform(SHORTEST_S, LONGEST_S) * self.waits)
        picture = Image.frombytes("RGB", (SIDE, SIDE), random.randbytes(3 * SIDE**2))
        return [{"role": "user", "content": [{"type": "image", "image": picture}]}], seconds, False
