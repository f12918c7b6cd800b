"""Decodes and encodes a batch in threads, ahead of the step that needs it."""

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from conf.data_schema import DataConfig
from conf.errors import RunFailure
from trainer.data.dataset import Dataset
from trainer.data.errors import BadRow
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from workers.batch import Prompt
from workers.cluster.group import Executor, Pending

log = logging.getLogger(__name__)

Batch = tuple[list[Row], list[Prompt]]


class Loader:
    def __init__(self, encoder: PromptEncoder, config: DataConfig, executor: Executor) -> None:
        self.encoder = encoder
        self.config = config
        self.share = executor.share
        self.threads = ThreadPoolExecutor(config.dataloader_num_workers) if config.dataloader_num_workers else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.threads:
            self.threads.shutdown(cancel_futures=True)

    def start(self, rows: Dataset, positions: Sequence[int]) -> Pending[Batch]:
        """A row that turns out bad only now, and may be skipped, leaves the batch one short."""
        loads = [functools.partial(self._load, rows, position) for position in positions]
        results = [self.threads.submit(load).result if self.threads else load for load in loads]

        def collect() -> Batch:
            batch: Batch = ([], [])
            seen: Counter[int] = Counter()
            for position, result in zip(positions, results, strict=True):
                try:
                    row, prompt = result()
                except BadRow as problem:
                    self._skip_or_fail(f"{rows.where(position)}: {problem}")
                    continue
                batch[0].append(row)
                batch[1].append(replace(prompt, repeat=seen[row.number]))
                seen[row.number] += 1
            return batch

        return collect

    def _load(self, rows: Dataset, position: int) -> tuple[Row, Prompt]:
        row = rows[position]
        return row, self.encoder.encode(row, self.share)

    def _skip_or_fail(self, problem: str) -> None:
        if not self.config.skip_bad_rows:
            raise RunFailure(f"{problem}. Fix or remove the row, or set data.skip_bad_rows=true.")
        log.warning("Skipping %s", problem)
