"""Turns rows into prompts on threads in a rank's process, so that no decoded pixels reach the driver."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from trainer.data.agents import AGENT_COLUMNS
from trainer.data.errors import BadRow
from trainer.data.media import read_into_memory
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from workers.batch import Prompt
from workers.cluster.worker_process import WorkerProcess
from workers.liveness import progress


@dataclass(frozen=True)
class PreprocessRequest:
    """A row that the driver sends to a rank for preprocessing.

    It holds the bytes of its image and video files, because the rank's node may not have access to the data.
    """

    row: Row
    images_from: Row | None  # If set, this row's images and videos replace those of `row`.

    @classmethod
    def from_row(cls, row: Row, images_from: Row | None) -> Self:
        return cls(_with_file_bytes(row), images_from and _with_file_bytes(images_from))


def _with_file_bytes(row: Row) -> Row:
    """Returns the row with its media files read into bytes, and without the fields that encoding does not use."""
    videos = [replace(video, media=list(map(read_into_memory, video.media))) for video in row.videos]
    used_info = {name: row.extra_info.get(name) for name in AGENT_COLUMNS}
    unused_fields: dict[str, Any] = {"answer": None, "extra_info": used_info, "columns": {}, "media_columns": {}}
    if row.target:
        row = replace(row, target=replace(row.target, images=tuple(map(read_into_memory, row.target.images))))
    return replace(row, images=list(map(read_into_memory, row.images)), videos=videos, **unused_fields)


def _use_one_torch_thread() -> None:
    """Limits the calling thread to one PyTorch thread.

    With a second OpenMP thread team in the process, OpenMP stops spin-waiting, which slows every call of the model.
    """
    torch.set_num_threads(1)  # Threads that have already run PyTorch code keep their thread count.


class Preprocessor:
    """The data loader's worker on a rank, which decodes images and tokenizes prompts in the background."""

    def __init__(self, worker_process: WorkerProcess, make_encoder: Callable[[], PromptEncoder]) -> None:
        self.encoder = make_encoder()
        self.put_object = worker_process.share
        count = self.encoder.config.dataloader_num_workers
        self.threads = ThreadPoolExecutor(count, initializer=_use_one_torch_thread) if count else None
        self._batches: dict[int, list[Callable[[], Prompt | BadRow]]] = {}

    def submit(self, requests: list[PreprocessRequest], batch_id: int) -> None:
        """Queues a batch for encoding, under an id by which `collect` fetches it.

        With `data.dataloader_num_workers=0`, the encoding happens in `collect`.
        """
        jobs = [functools.partial(self._encode, request) for request in requests]
        self._batches[batch_id] = [self.threads.submit(job).result if self.threads else job for job in jobs]

    def collect(self, batch_id: int) -> list[Prompt | BadRow]:
        """Waits for a queued batch, and returns each row's prompt or error, in order."""
        prompts = []
        for result in self._batches.pop(batch_id):
            prompts.append(result())
            progress.tick()
        return prompts

    def close(self) -> None:
        if self.threads:
            self.threads.shutdown(wait=False, cancel_futures=True)

    def _encode(self, request: PreprocessRequest) -> Prompt | BadRow:
        try:
            return self.encoder.encode(request.row, self.put_object, request.images_from)
        except BadRow as error:
            return error
