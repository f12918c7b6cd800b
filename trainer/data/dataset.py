"""The rows of a list of files, each checked before training starts."""

import bisect
import itertools
import logging
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from tqdm import tqdm

from conf.data_schema import DataConfig
from conf.errors import ConfigError
from trainer.data.errors import BadRow
from trainer.data.lengths import LengthCache
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row, RowReader, where
from trainer.data.selection import FileSelection

log = logging.getLogger(__name__)

MAX_PROBLEMS_SHOWN = 10
CHUNK = 256  # Rows tokenised at once.


class Dataset:
    def __init__(self, parts: list[FileSelection], config: DataConfig, encoder: PromptEncoder) -> None:
        self.config = config
        self.reader = RowReader(config, encoder.box_extent)
        self.dropped = {"overlong": 0, "bad": 0}
        self.columns: set[str] = set()
        self.prompt_lengths = np.zeros(0, dtype=int)  # By position.
        self.has_videos = self.has_images = False
        self._problems: list[str] = []
        self.parts = [self._usable(part, LengthCache(part.source, encoder)) for part in parts]
        if self._problems:
            raise self._refusal()
        self._starts = [0, *itertools.accumulate(len(part.indices) for part in self.parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Row:
        return self._read(*self._locate(position))

    @property
    def longest_prompt(self) -> int:
        return int(self.prompt_lengths.max(initial=0))

    def where(self, position: int) -> str:
        part, index = self._locate(position)
        return where(part.source, index)

    def _locate(self, position: int) -> tuple[FileSelection, int]:
        number = bisect.bisect_right(self._starts, position) - 1
        return self.parts[number], int(self.parts[number].indices[position - self._starts[number]])

    def _read(self, part: FileSelection, index: int) -> Row:
        return self.reader.read(part.source, index, part.first_number + index, part.name, part.source_name)

    def _usable(self, part: FileSelection, lengths: LengthCache) -> FileSelection:
        usable_lengths, distinct = np.zeros(len(part.source), dtype=int), np.unique(part.indices)
        starts = tqdm(range(0, len(distinct), CHUNK), "Checking rows", unit_scale=CHUNK, leave=False, disable=None)
        try:
            for start in starts:
                chunk = distinct[start : start + CHUNK].tolist()
                readable = [index for index in chunk if self._request_length(part, index, lengths)]
                for index, length in zip(readable, lengths.lengths(readable), strict=True):
                    usable_lengths[index] = length if self._fits(length, part, index) else 0
        finally:
            lengths.save()
        kept = part.indices[usable_lengths[part.indices] > 0]
        self.prompt_lengths = np.concatenate([self.prompt_lengths, usable_lengths[kept]])
        return replace(part, indices=kept)

    def _request_length(self, part: FileSelection, index: int, lengths: LengthCache) -> bool:
        """False for a bad row."""
        try:
            row = self._read(part, index)
            lengths.request(index, row)
        except BadRow as problem:
            self._note_bad(f"{where(part.source, index)}: {problem}")
            return False
        self.columns.update(row.columns, row.extra_info, row.media_columns)
        self.has_videos |= bool(row.videos)
        self.has_images |= bool(row.images or row.videos)
        return True

    def _fits(self, length: int, part: FileSelection, index: int) -> bool:
        limit = self.config.max_prompt_length
        if length > limit:
            self.dropped["overlong"] += 1
            if not self.config.filter_overlong_prompts:
                self._note_problem(
                    f"{where(part.source, index)}: the prompt has {length} tokens, over "
                    f"data.max_prompt_length={limit}; raise that, "
                    "lower data.max_pixels, or set data.filter_overlong_prompts=true"
                )
            return False
        return True

    def _note_bad(self, problem: str) -> None:
        self.dropped["bad"] += 1
        if not self.config.skip_bad_rows:
            self._note_problem(problem)
        elif self.dropped["bad"] <= MAX_PROBLEMS_SHOWN:
            log.warning("Skipping %s", problem)

    def _note_problem(self, problem: str) -> None:
        self._problems.append(problem)
        if len(self._problems) == MAX_PROBLEMS_SHOWN:
            self._problems.append("(the check stopped here; there may be more)")
            raise self._refusal()

    def _refusal(self) -> ConfigError:
        can_skip = self.dropped["bad"] and not self.config.skip_bad_rows
        fix = "Fix or remove them" + (", or set data.skip_bad_rows=true" if can_skip else "")
        return ConfigError("\n  ".join([f"Some rows cannot be used. {fix}. Rows count from 0.", *self._problems]))


class PromptStats(NamedTuple):
    """The prompt lengths that the memory estimate needs, in tokens."""

    longest: int
    image_tokens: float  # The mean in a set that has pictures, which bounds their tokens; else 0.

    @classmethod
    def of(cls, *sets: Dataset) -> Self:
        means = (rows.prompt_lengths.mean() if rows.has_images and len(rows) else 0 for rows in sets)
        return cls(max(rows.longest_prompt for rows in sets), float(max(means)))
