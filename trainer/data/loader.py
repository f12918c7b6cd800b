"""Reads a batch's rows, and has the actor's ranks decode them ahead of the step that needs them."""

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from conf.errors import RunFailure
from trainer.data.dataset import Dataset
from trainer.data.decoder import Decoder, Order
from trainer.data.errors import BadRow
from trainer.data.rows import Row
from trainer.job import Job
from workers.batch import Prompt
from workers.buckets import even_slices
from workers.cluster.group import Pending, Pool, WorkerGroup

log = logging.getLogger(__name__)

ROLE = "loader"
Batch = tuple[list[Row], list[Prompt]]


class Loader:
    def __init__(self, job: Job, pool: Pool) -> None:
        self.config = job.config.data
        self.decoders = WorkerGroup(ROLE, pool, Decoder, job.processor, job.encoder.family, self.config)
        self.decoders.wait_until_started()
        self._tickets = itertools.count()

    def start(
        self, rows: Dataset, positions: Sequence[int], pictures_from: Mapping[int, int] | None = None
    ) -> Pending[Batch]:
        """A row that turns out bad only now, and may be skipped, leaves the batch one short.

        `pictures_from` has, by position, the row whose pictures a prompt gets in place of its own.
        """

        def read(position: int) -> tuple[Row, Order] | BadRow:
            try:
                row = rows[position]
                return row, Order.of(row, rows[pictures_from[position]] if pictures_from else None)
            except BadRow as problem:
                return problem

        with ThreadPoolExecutor(self.config.dataloader_num_workers or 1) as threads:
            readings = list(threads.map(read, positions))
        orders = [reading[1] for reading in readings if not isinstance(reading, BadRow)]
        found = [reading if isinstance(reading, BadRow) else reading[0] for reading in readings]
        ticket, shares = next(self._tickets), even_slices(len(orders), len(self.decoders.pool))
        self.decoders.each(Decoder.begin, [orders[share] for share in shares], ticket)()

        def collect() -> Batch:
            prompts = itertools.chain(*self.decoders.broadcast(Decoder.collect, ticket))
            batch: Batch = ([], [])
            seen: Counter[int] = Counter()
            for position, row in zip(positions, found, strict=True):
                if isinstance(row, BadRow):
                    self._skip_or_fail(f"{rows.where(position)}: {row}")
                elif isinstance(prompt := next(prompts), BadRow):
                    self._skip_or_fail(f"{rows.where(position)}: {prompt}")
                else:
                    batch[0].append(row)
                    batch[1].append(replace(prompt, repeat=seen[row.number]))
                    seen[row.number] += 1
            return batch

        return collect

    def _skip_or_fail(self, problem: str) -> None:
        if not self.config.skip_bad_rows:
            raise RunFailure(f"{problem}. Fix or remove the row, or set data.skip_bad_rows=true.")
        log.warning("Skipping %s", problem)
