"""The training or validation dataset: the rows of a list of files, each checked before training starts."""

import bisect
import functools
import itertools
import logging
from collections.abc import Iterator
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
from trainer.data.shards import Shard

log = logging.getLogger(__name__)

MAX_PROBLEMS_SHOWN = 10
CHUNK_SIZE = 256  # How many rows are tokenised in one call.


class LengthLimit(NamedTuple):
    """The most tokens that a row may have, and how messages name that limit."""

    subject: str
    key: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.key}={self.tokens}"


class Dataset:
    """The usable rows of several files, indexed by position from 0.

    The constructor reads every selected row and measures its prompt. Bad and overlong rows are dropped where the config
    allows it, and otherwise reported together in one ConfigError.
    """

    def __init__(
        self,
        selections: list[FileSelection],
        config: DataConfig,
        encoder: PromptEncoder,
        reader: RowReader | None = None,
        limit: LengthLimit | None = None,
    ) -> None:
        self.config = config
        self.limit = limit or LengthLimit("prompt", "data.max_prompt_length", config.max_prompt_length)
        self.reader = reader or RowReader(config, encoder.resizer.box_extent, has_episodes=bool(encoder.agents))
        self.dropped = {"overlong": 0, "bad": 0}
        self.first_bad: str | None = None  # Where the first bad row is, and what is wrong with it.
        self.columns: set[str] = set()
        self.prompt_lengths = np.zeros(0, dtype=int)  # [rows], in tokens.
        self.has_videos = self.has_images = self.has_sized_images = self.has_episodes = False
        self.rows_with_images = self.rows_with_videos = 0
        self._warnings: dict[str, tuple[int, str]] = {}  # For each, the number of rows and the first one.
        self._first_of_source: dict[str, tuple[FileSelection, int]] = {}  # The first usable row of each data source.
        self._problems: list[str] = []
        self._reads_images, self._agents = encoder.family.reads_images, encoder.agents
        self.selections = [
            self._drop_unusable(selection, LengthCache(selection.source, encoder)) for selection in selections
        ]
        if self._problems:
            raise self._config_error()
        for warning, (count, first) in itertools.islice(self._warnings.items(), MAX_PROBLEMS_SHOWN):
            log.warning("%s Rows like this: %d. The first is %s.", warning, count, first)
        self._starts = [0, *itertools.accumulate(len(selection.indices) for selection in self.selections)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Row:
        return self._read(*self._locate(position))

    @property
    def longest_prompt(self) -> int:
        return int(self.prompt_lengths.max(initial=0))

    @functools.cached_property
    def distinct_rows(self) -> int:
        """The number of rows, without the repeats that `#N` or naming a file twice makes."""
        return sum({part.source.label: len(np.unique(part.indices)) for part in self.selections}.values())

    def where(self, position: int) -> str:
        """Returns the file and index of the row at `position`, for messages."""
        selection, index = self._locate(position)
        return where(selection.source, index)

    def in_file(self, position: int) -> tuple[Shard, int]:
        """Returns the shard that holds the row at `position`, and the row's index there."""
        selection, index = self._locate(position)
        return selection.source.locate(index)

    def first_rows_of_sources(self) -> Iterator[Row]:
        """Yields the first row of each data source."""
        return itertools.starmap(self._read, self._first_of_source.values())

    def _locate(self, position: int) -> tuple[FileSelection, int]:
        """Returns the selection that holds the row at `position`, and the row's index in its file."""
        number = bisect.bisect_right(self._starts, position) - 1
        return self.selections[number], int(self.selections[number].indices[position - self._starts[number]])

    def _read(self, selection: FileSelection, index: int) -> Row:
        return self.reader.read(
            selection.source, index, selection.first_number + index, selection.name, selection.source_name
        )

    def _drop_unusable(self, selection: FileSelection, lengths: LengthCache) -> FileSelection:
        """Returns the selection without its bad and overlong rows, and records the other rows' prompt lengths."""
        usable_lengths, distinct = np.zeros(len(selection.source), dtype=int), np.unique(selection.indices)
        media = np.zeros((len(selection.source), 2), dtype=bool)  # [rows, 2]: whether each has images, and videos.
        starts = range(0, len(distinct), CHUNK_SIZE)
        progress_bar = tqdm(starts, "Checking rows", unit_scale=CHUNK_SIZE, leave=False, disable=None)
        try:
            for start in progress_bar:
                chunk = distinct[start : start + CHUNK_SIZE].tolist()
                readable = {}  # Each row's data source, by its index.
                for index in chunk:
                    if row := self._request_length(selection, index, lengths):
                        readable[index] = row.data_source
                        media[index] = bool(row.all_images), bool(row.videos)
                for index, length in zip(readable, lengths.lengths(list(readable)), strict=True):
                    if self._fits(length, selection, index):
                        usable_lengths[index] = length
                        self._first_of_source.setdefault(readable[index], (selection, index))
        finally:
            lengths.save()
        kept = selection.indices[usable_lengths[selection.indices] > 0]
        self.prompt_lengths = np.concatenate([self.prompt_lengths, usable_lengths[kept]])
        self.rows_with_images += int(media[kept, 0].sum())
        self.rows_with_videos += int(media[kept, 1].sum())
        return replace(selection, indices=kept)

    def _request_length(self, selection: FileSelection, index: int, lengths: LengthCache) -> Row | None:
        """Reads a row, notes its columns and media, and queues it for measuring. Returns None for a bad row."""
        try:
            row = self._read(selection, index)
            lengths.request(index, row)
            self.has_episodes |= bool(self._agents and self._agents.is_episode(row))
        except BadRow as error:
            self._note_bad(f"{where(selection.source, index)}: {error}")
            return None
        self.columns.update(row.columns, row.extra_info, row.media_columns)
        self.has_videos |= bool(row.videos)
        self.has_images |= bool(row.all_images or row.videos)
        self.has_sized_images |= any(options.sets_size for options in row.image_options)
        for warning in dict.fromkeys(row.warnings):
            count, first = self._warnings.get(warning, (0, row.where))
            self._warnings[warning] = count + 1, first
        return row

    def _fits(self, length: int, selection: FileSelection, index: int) -> bool:
        """Returns whether a row is within the limit, and records it as overlong if not."""
        if length > self.limit.tokens:
            self.dropped["overlong"] += 1
            if not self.config.filter_overlong_prompts:
                self._note_problem(
                    f"{where(selection.source, index)}: the {self.limit.subject} has {length} tokens, over "
                    f"{self.limit}; raise that, "
                    f"{'lower data.max_pixels, ' * self._reads_images}or set data.filter_overlong_prompts=true"
                )
            return False
        return True

    def _note_bad(self, problem: str) -> None:
        self.dropped["bad"] += 1
        self.first_bad = self.first_bad or problem
        if not self.config.skip_bad_rows:
            self._note_problem(problem)
        elif self.dropped["bad"] <= MAX_PROBLEMS_SHOWN:
            log.warning("Skipping %s", problem)

    def _note_problem(self, problem: str) -> None:
        """Records a problem that will fail the check, and raises at once when there are MAX_PROBLEMS_SHOWN."""
        self._problems.append(problem)
        if len(self._problems) == MAX_PROBLEMS_SHOWN:
            self._problems.append("(the check stopped here; there may be more)")
            raise self._config_error()

    def _config_error(self) -> ConfigError:
        can_skip = self.dropped["bad"] and not self.config.skip_bad_rows
        fix = "Fix or remove them" + (", or set data.skip_bad_rows=true" if can_skip else "")
        return ConfigError("\n  ".join([f"Some rows cannot be used. {fix}. Rows count from 0.", *self._problems]))


def media_summary(*datasets: Dataset) -> str:
    """Says how many rows of each dataset have images, and how many have videos if any do."""
    datasets = tuple(filter(len, datasets))
    images = " and ".join(str(dataset.rows_with_images) for dataset in datasets)
    videos = " and ".join(str(dataset.rows_with_videos) for dataset in datasets)
    return f"{images} with images" + f"; {videos} with videos" * any(dataset.rows_with_videos for dataset in datasets)


class PromptStats(NamedTuple):
    """The prompt lengths that the memory estimate needs, in tokens."""

    longest: int
    image_tokens: float  # An upper bound on the mean: the mean prompt length, or 0 for a dataset without images.

    @classmethod
    def from_datasets(cls, *datasets: Dataset) -> Self:
        """Returns the largest value of each statistic over the datasets."""
        means = (dataset.prompt_lengths.mean() if dataset.has_images and len(dataset) else 0 for dataset in datasets)
        return cls(max(dataset.longest_prompt for dataset in datasets), float(max(means)))
