"""Caches prompt lengths on disk between runs."""

import contextlib
import hashlib
import os
import zlib
from dataclasses import replace

import numpy as np

from conf.paths import cache_dir
from trainer.data.prompts import LengthInputs, PromptEncoder
from trainer.data.rows import Row
from trainer.data.shards import Source


class LengthCache:
    """The prompt lengths of one source's rows, stored in one file per source and processor.

    A row's entry is valid as long as its source, its text and its media files are unchanged.
    """

    def __init__(self, source: Source, encoder: PromptEncoder) -> None:
        self.encoder, self.version = encoder, source.version
        key = hashlib.sha256(ascii((source.label, encoder.fingerprint)).encode()).hexdigest()
        self.file = cache_dir() / "lengths-v1" / f"{key}.npy"
        self.entries = np.full((len(source), 2), -1)  # [rows, 2]: each row's length and checksum.
        with contextlib.suppress(OSError, ValueError, EOFError):
            if (stored := np.load(self.file)).shape == self.entries.shape:
                self.entries = stored
        self.changed = False
        self._queued: dict[int, tuple[LengthInputs, int]] = {}

    def request(self, index: int, row: Row) -> None:
        """Queues a row for measuring, unless its cached length is valid. Raises BadRow if it cannot be measured."""
        checksum = _checksum(row, self.version)  # The source's version covers the columns that choose its tools.
        if self.entries[index, 1] != checksum:
            self._queued[index] = self.encoder.length_inputs(row), checksum

    def lengths(self, indices: list[int]) -> list[int]:
        """Measures the queued rows in one batch, and returns the lengths of rows that were passed to `request`."""
        queued, self._queued = self._queued, {}
        if queued:
            inputs, checksums = zip(*queued.values(), strict=True)
            self.entries[list(queued)] = np.transpose([self.encoder.lengths(list(inputs)), checksums])
            self.changed = True
        return self.entries[indices, 0].tolist()

    def save(self) -> None:
        if not self.changed:
            return
        staging = self.file.with_suffix(f".{os.getpid()}.npy")
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
            self.file.parent.mkdir(parents=True, exist_ok=True)
            np.save(staging, self.entries)
            staging.replace(self.file)


def _checksum(row: Row, source_version: str) -> int:
    """Returns a checksum of the row's text and of its media's options, sizes and times of change."""

    def version(media: bytes | str) -> object:
        if isinstance(media, bytes):
            return len(media)
        status = os.stat(media)
        return media, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    videos = [(video.fps, video.options, *map(version, video.media)) for video in row.videos]
    sizes = {index: options for index, options in enumerate(row.image_options) if options.sets_size}
    parts = source_version, row.messages, *map(version, row.all_images), sizes, videos
    return zlib.crc32(repr((*parts, replace(row.target, images=())) if row.target else parts).encode())
