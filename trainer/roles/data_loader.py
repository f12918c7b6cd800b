"""Reads a batch's rows on the driver, and has the actor's ranks preprocess them ahead of the step that needs them."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from conf.data_schema import DataConfig
from conf.errors import RunFailure
from trainer.data.dataset import Dataset
from trainer.data.errors import BadRow
from trainer.data.preprocessor import Preprocessor, PreprocessRequest
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from workers.batch import Prompt
from workers.buckets import even_slices
from workers.cluster.group import Pool, WorkerGroup
from workers.liveness import progress

log = logging.getLogger(__name__)

ROLE = "loader"
# The share of skipped rows is taken over a batch, or over this many rows if a batch is smaller.
MIN_SKIP_WINDOW = 20
PromptBatch = tuple[list[Row], list[Prompt]]


class RowFailure(RunFailure):
    """A row passed the checks before the run, and turned out bad when it was loaded."""


class SkipLimit:
    """Ends a run in which too many of a dataset's latest rows are skipped, as when their images' disk has gone."""

    def __init__(self, limit: float, dataset_rows: int) -> None:
        self.limit = limit
        self.min_window = min(MIN_SKIP_WINDOW, dataset_rows)
        self._latest: dict[str, str | None] = {}  # By row, oldest first: the problem for which it was skipped, if any.

    def add_batch(self, problems: dict[str, str | None]) -> None:
        window = max(len(problems), self.min_window)
        earlier = [item for item in self._latest.items() if item[0] not in problems]
        self._latest = dict([*earlier, *problems.items()][-window:])
        skipped = list(filter(None, self._latest.values()))
        if len(skipped) > self.limit * window:
            raise RowFailure(
                f"{len(skipped)} of the last {len(self._latest)} rows were skipped, which is over "
                f"data.max_skipped_ratio={self.limit:g}. The latest is {skipped[-1]}. Restore the data, and resume."
            )


class DataLoader:
    """Turns rows into prompts in the background. The pixels go to the object store, and never reach the driver."""

    def __init__(self, pool: Pool, config: DataConfig, make_encoder: Callable[[], PromptEncoder]) -> None:
        self.config = config
        self.preprocessors = WorkerGroup(ROLE, pool, Preprocessor, make_encoder)
        self.preprocessors.wait_until_started()
        self.batch_ids = itertools.count()
        self._skip_limits: dict[Dataset, SkipLimit] = {}

    def submit(
        self, rows: Dataset, positions: Sequence[int], images_from: Mapping[int, int] | None = None
    ) -> "BatchFuture":
        """Starts reading the rows at `positions`. `images_from` maps each to a row whose images replace its own."""

        def read(position: int) -> tuple[Row, PreprocessRequest] | BadRow:
            progress.tick()
            try:
                row = rows[position]
                return row, PreprocessRequest.from_row(row, rows[images_from[position]] if images_from else None)
            except BadRow as problem:
                return problem

        threads = ThreadPoolExecutor(self.config.dataloader_num_workers or 1)
        reads = threads.map(read, positions)
        threads.shutdown(wait=False)
        limit = self._skip_limits.setdefault(rows, SkipLimit(self.config.max_skipped_ratio, rows.distinct_rows))
        return BatchFuture(self, positions, list(map(rows.where, positions)), reads, limit)


class BatchFuture:
    """A batch that is being loaded: first the driver's threads read it, and then the ranks' threads preprocess it."""

    def __init__(
        self,
        loader: DataLoader,
        positions: Sequence[int],
        locations: list[str],
        reads: Iterator[tuple[Row, PreprocessRequest] | BadRow],
        skip_limit: SkipLimit,
    ) -> None:
        self.preprocessors, self.batch_id = loader.preprocessors, next(loader.batch_ids)
        self.skips_bad_rows = loader.config.skip_bad_rows
        self.skip_limit = skip_limit
        self.positions, self.locations = positions, locations
        self._reads = reads
        self._rows: list[Row | BadRow] | None = None
        self._batch: PromptBatch | None = None

    def start_preprocessing(self) -> list[Row | BadRow]:
        """Waits for the rows, and sends them to the actor's ranks, which must have no call under way."""
        if self._rows is None:
            reads = list(self._reads)
            self._rows = [read if isinstance(read, BadRow) else read[0] for read in reads]
            requests = [read[1] for read in reads if not isinstance(read, BadRow)]
            by_rank = [requests[part] for part in even_slices(len(requests), len(self.preprocessors.pool))]
            self.preprocessors.each(Preprocessor.submit, by_rank, self.batch_id)()
        return self._rows

    def result(self) -> PromptBatch:
        """Waits for the rows and their prompts. Under `data.skip_bad_rows`, a bad row leaves the batch one short."""
        if self._batch is None:
            rows, seen = self.start_preprocessing(), Counter[int]()
            prompts = itertools.chain(*self.preprocessors.broadcast(Preprocessor.collect, self.batch_id))
            batch: PromptBatch = ([], [])
            problems: list[str | None] = []
            for location, row in zip(self.locations, rows, strict=True):
                if isinstance(row, BadRow):
                    problems.append(self._skip_or_fail(f"{location}: {row}"))
                elif isinstance(prompt := next(prompts), BadRow):
                    problems.append(self._skip_or_fail(f"{location}: {prompt}"))
                else:
                    problems.append(None)
                    batch[0].append(row)
                    batch[1].append(replace(prompt, repeat=seen[row.number]))
                    seen[row.number] += 1
            self._batch = batch
            self.skip_limit.add_batch(dict(zip(self.locations, problems, strict=True)))
        return self._batch

    def _skip_or_fail(self, problem: str) -> str:
        if not self.skips_bad_rows:
            raise RowFailure(f"{problem}. Fix or remove the row, or set data.skip_bad_rows=true.")
        log.warning("Skipping %s", problem)
        return problem
