"""Prompt lengths, remembered between runs."""

import contextlib
import hashlib
import os
import zlib

import numpy as np

from conf.paths import cache_dir
from trainer.data.prompts import Outline, PromptEncoder
from trainer.data.rows import Row
from trainer.data.sources import Source


class LengthCache:
    """One file per source and processor. A row's entry holds as long as its text and its media files are unchanged."""

    def __init__(self, source: Source, encoder: PromptEncoder) -> None:
        self.encoder = encoder
        key = hashlib.sha256(f"{source.version} {encoder.fingerprint}".encode()).hexdigest()
        self.file = cache_dir() / "lengths-v1" / f"{key}.npy"
        self.entries = np.full((len(source), 2), -1)  # Length and stamp.
        with contextlib.suppress(OSError, ValueError, EOFError):
            self.entries = np.load(self.file)
        self.changed = False
        self._waiting: dict[int, tuple[Outline, int]] = {}

    def request(self, index: int, row: Row) -> None:
        """Raises BadRow if the row cannot be measured."""
        stamp = _stamp(row)
        if self.entries[index, 1] != stamp:
            self._waiting[index] = self.encoder.meta_model(row), stamp

    def lengths(self, indices: list[int]) -> list[int]:
        """Of rows that were requested."""
        waiting, self._waiting = self._waiting, {}
        if waiting:
            outlines, stamps = zip(*waiting.values(), strict=True)
            self.entries[list(waiting)] = np.transpose([self.encoder.lengths(list(outlines)), stamps])
            self.changed = True
        return self.entries[indices, 0].tolist()

    def save(self) -> None:
        if not self.changed:
            return
        draft = self.file.with_suffix(f".{os.getpid()}.npy")
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
            self.file.parent.mkdir(parents=True, exist_ok=True)
            np.save(draft, self.entries)
            draft.replace(self.file)


def _stamp(row: Row) -> int:
    def version(media: bytes | str) -> object:
        if isinstance(media, bytes):
            return len(media)
        status = os.stat(media)
        return media, status.st_size, status.st_mtime_ns

    videos = [(video.fps, *map(version, video.media)) for video in row.videos]
    return zlib.crc32(repr((row.messages, *map(version, row.images), videos)).encode())
