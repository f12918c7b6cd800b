"""The loader's side in a rank's process: threads that turn rows into prompts, so that no pixel reaches the driver."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from conf.data_schema import DataConfig
from trainer.data.errors import BadRow
from trainer.data.media import carried
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from workers.batch import Prompt
from workers.cluster.worker_process import WorkerProcess
from workers.liveness import progress
from workers.models.families import Family


@dataclass(frozen=True)
class PreprocessRequest:
    """Its rows have their files' bytes, since a rank's node need not see the data."""

    row: Row
    pictures_of: Row | None  # The row whose pictures replace its own.

    @classmethod
    def of(cls, row: Row, pictures_of: Row | None) -> Self:
        return cls(_portable(row), pictures_of and _portable(pictures_of))


def _portable(row: Row) -> Row:
    videos = [replace(video, media=list(map(carried, video.media))) for video in row.videos]
    unread: dict[str, Any] = {"answer": None, "extra_info": {}, "columns": {}, "media_columns": {}}
    return replace(row, images=list(map(carried, row.images)), videos=videos, **unread)


def _compute_alone() -> None:
    """With a second team of threads in the process, OpenMP stops spinning, and each of the model's calls is slower."""
    torch.set_num_threads(1)  # Threads that have computed already keep their own count.


class Preprocessor:
    def __init__(self, worker_process: WorkerProcess, processor: Any, family: Family, config: DataConfig) -> None:
        self.encoder = PromptEncoder(processor, family, config)
        self.share = worker_process.share
        count = config.dataloader_num_workers
        self.threads = ThreadPoolExecutor(count, initializer=_compute_alone) if count else None
        self._batches: dict[int, list[Callable[[], Prompt | BadRow]]] = {}

    def begin(self, orders: list[PreprocessRequest], ticket: int) -> None:
        jobs = [functools.partial(self._encode, order) for order in orders]
        self._batches[ticket] = [self.threads.submit(job).result if self.threads else job for job in jobs]

    def collect(self, ticket: int) -> list[Prompt | BadRow]:
        prompts = []
        for result in self._batches.pop(ticket):
            prompts.append(result())
            progress.tick()
        return prompts

    def close(self) -> None:
        if self.threads:
            self.threads.shutdown(wait=False, cancel_futures=True)

    def _encode(self, order: PreprocessRequest) -> Prompt | BadRow:
        try:
            return self.encoder.encode(order.row, self.share, order.pictures_of)
        except BadRow as problem:
            return problem
