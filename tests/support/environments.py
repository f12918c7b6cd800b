"""Environments and tools for tests. Their processes import this, so it imports nothing heavy."""

import os
import random
import time
import zlib
from pathlib import Path

from PIL import Image

SIZES = [(70, 100), (130, 64), (64, 64)]
POSTER = Image.frombytes("RGB", (400, 40), random.Random(0).randbytes(3 * 400 * 40))  # It is wider than a thumbnail.


def pictures(label):
    """The pictures that go with an observation's label: as many as its last digit says."""
    sizes = [SIZES[(label // 10 + number) % len(SIZES)] for number in range(label % 10)]
    return [Image.frombytes("RGB", size, random.Random(label).randbytes(3 * size[0] * size[1])) for size in sizes]


def observation(label):
    parts = [{"type": "image", "image": picture} for picture in pictures(label)]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": f"See {label}."}]}]


class Scripted:
    """Takes one to four turns, with up to two pictures each. It remembers what it was told.

    A row whose answer is "blind" gets no picture.
    """

    def __init__(self, row):
        self.is_blind, self.heard, self.turns = row["answer"] == "blind", "", None

    def step(self, text):
        self.heard += text
        number = zlib.crc32(self.heard.encode())
        self.turns = (self.turns or 1 + number % 4) - 1
        label = 10 * (1 + number // 4 % 3) + (0 if self.is_blind else number // 12 % 3)
        return observation(label), 0.25, not self.turns


class Endless:
    """Always shows the same picture."""

    def __init__(self, row):
        pass

    def step(self, text):
        return observation(11), 1.0, False


class Crowded:
    """Its reward is the number of turns that are being answered. The row's answer names a folder to count them in."""

    def __init__(self, row):
        self.folder = Path(row["answer"])

    def step(self, text):
        (mark := self.folder / f"{os.getpid()}.turn").touch()
        deadline = time.monotonic() + 20
        while not (self.folder / "met").exists() and len(os.listdir(self.folder)) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)  # Any further turn has time to begin.
        count = len(list(self.folder.glob("*.turn")))
        (self.folder / "met").touch()
        mark.unlink()
        return observation(10), count, True


class Poster:
    """Shows `POSTER`, and ends after the next turn."""

    def __init__(self, row):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        parts = [{"type": "image", "image": POSTER}, {"type": "text", "text": "Look."}]
        return [{"role": "user", "content": parts}], 0.0, self.turns == 2


class Faulty(Scripted):
    """Has the accident that the row's answer names."""

    def __init__(self, row):
        super().__init__(row)
        self.accident = row["answer"]

    def step(self, text):
        if self.accident == "raises":
            raise KeyError("no such door")
        if self.accident == "dies":
            os._exit(3)
        if self.accident == "hangs":
            time.sleep(1000)
        if self.accident == "thin":  # Qwen's processor refuses such an aspect ratio.
            return [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (1, 900))}]}], 0, False
        return super().step(text)


class Forgetful(Scripted):
    """Answers differently in each run."""

    def step(self, text):
        return [{"role": "user", "content": str(time.time_ns() % 10**9).zfill(9)}], 0, False


class Greeting:
    """A TRL environment, whose reset adds to the prompt: the same text for all, unless the answer is "varies"."""

    def reset(self, **row):
        return f" Door {os.getpid():08}." if row["reward_model"]["ground_truth"] == "varies" else " Door 1."

    def get_reward(self):
        return 2.0

    def knock(self, times: int) -> str:
        """Knocks on the door.

        Args:
            times: How often.
        """
        return "Who?"


def add(first: int, second: int) -> int:
    """Adds two numbers.

    Args:
        first: One number.
        second: Another.
    """
    return first + second


class Colours:
    """Shows a red or a blue picture, and then rewards a lower-case letter for red and a capital for blue.

    A row's answer is two colours. The first is asked for, and `shown` says which of the two is shown.
    """

    def __init__(self, row, shown):
        colours = row["answer"].split()
        self.asked, self.picture = colours[0], Image.new("RGB", (64, 64), colours[int(shown)])

    def step(self, text):
        picture, self.picture = self.picture, None
        if picture:
            return [{"role": "user", "content": [{"type": "image", "image": picture}]}], 0, False
        return [], float(text.islower() if self.asked == "red" else text.isupper()), True
