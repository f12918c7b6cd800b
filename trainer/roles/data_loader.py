"""Reads a batch's rows, and has the actor's ranks decode them ahead of the step that needs them."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from conf.errors import RunFailure
from trainer.data.dataset import Dataset
from trainer.data.errors import BadRow
from trainer.data.preprocessor import Preprocessor, PreprocessRequest
from trainer.data.rows import Row
from trainer.job import Job
from workers.batch import Prompt
from workers.buckets import even_slices
from workers.cluster.group import Pool, WorkerGroup
from workers.liveness import progress

log = logging.getLogger(__name__)

ROLE = "loader"
Batch = tuple[list[Row], list[Prompt]]


class RowFailure(RunFailure):
    """A row turned out bad only when it was drawn."""


class DataLoader:
    def __init__(self, job: Job, pool: Pool) -> None:
        self.config = job.config.data
        self.decoders = WorkerGroup(ROLE, pool, Preprocessor, job.processor, job.encoder.family, self.config)
        self.decoders.wait_until_started()
        self.tickets = itertools.count()

    def start(
        self, rows: Dataset, positions: Sequence[int], images_from: Mapping[int, int] | None = None
    ) -> "BatchFuture":
        """`images_from` has, by position, the row whose pictures a prompt gets in place of its own."""

        def read(position: int) -> tuple[Row, PreprocessRequest] | BadRow:
            progress.tick()
            try:
                row = rows[position]
                return row, PreprocessRequest.of(row, rows[images_from[position]] if images_from else None)
            except BadRow as problem:
                return problem

        threads = ThreadPoolExecutor(self.config.dataloader_num_workers or 1)
        readings = threads.map(read, positions)
        threads.shutdown(wait=False)
        return BatchFuture(self, list(map(rows.where, positions)), readings)


class BatchFuture:
    """A batch on its way: the driver's threads read it, and the ranks' threads then decode it."""

    def __init__(
        self, loader: DataLoader, places: list[str], readings: Iterator[tuple[Row, PreprocessRequest] | BadRow]
    ) -> None:
        self.decoders, self.ticket = loader.decoders, next(loader.tickets)
        self.skips_bad_rows = loader.config.skip_bad_rows
        self.places = places
        self._readings = readings
        self._rows: list[Row | BadRow] | None = None
        self._batch: Batch | None = None

    def hand_over(self) -> list[Row | BadRow]:
        """Waits for the reading, and starts the decoding. The actor's ranks must have no call under way."""
        if self._rows is None:
            readings = list(self._readings)
            self._rows = [reading if isinstance(reading, BadRow) else reading[0] for reading in readings]
            orders = [reading[1] for reading in readings if not isinstance(reading, BadRow)]
            shares = even_slices(len(orders), len(self.decoders.pool))
            self.decoders.each(Preprocessor.begin, [orders[share] for share in shares], self.ticket)()
        return self._rows

    def result(self) -> Batch:
        """A row that turns out bad only now, and may be skipped, leaves the batch one short."""
        if self._batch is None:
            rows, seen = self.hand_over(), Counter[int]()
            prompts = itertools.chain(*self.decoders.broadcast(Preprocessor.collect, self.ticket))
            self._batch = ([], [])
            for place, row in zip(self.places, rows, strict=True):
                if isinstance(row, BadRow):
                    self._skip_or_fail(f"{place}: {row}")
                elif isinstance(prompt := next(prompts), BadRow):
                    self._skip_or_fail(f"{place}: {prompt}")
                else:
                    self._batch[0].append(row)
                    self._batch[1].append(replace(prompt, repeat=seen[row.number]))
                    seen[row.number] += 1
        return self._batch

    def _skip_or_fail(self, problem: str) -> None:
        if not self.skips_bad_rows:
            raise RowFailure(f"{problem}. Fix or remove the row, or set data.skip_bad_rows=true.")
        log.warning("Skipping %s", problem)
