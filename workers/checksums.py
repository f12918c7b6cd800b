"""Computes the checksums that show whether a checkpoint's files are as they were written."""

import functools
import io
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from conf.text_files import decode
from workers.liveness import progress

CHECKSUMS = "checksums.json"  # The file that lists them, in a checkpoint or an export.
_BLOCK_BYTES, _THREADS = 2**22, 8


class ChecksumWriter(io.BufferedWriter):
    """A new binary file that computes its checksum as it is written. It must be written from start to end."""

    def __init__(self, file: Path) -> None:
        super().__init__(io.FileIO(file, "wb"))
        self.digest = xxhash.xxh3_64()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return super().write(data)


def checksum(file: Path) -> str:
    """Returns a file's XXH3. That of JSON or a chat template is of its content, however an editor has saved it."""
    if file.suffix in (".json", ".jinja"):
        return _content_checksum(file.read_bytes(), file.suffix)
    digest = xxhash.xxh3_64()
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
            progress.tick()
    return digest.hexdigest()


def checksums(files: Sequence[Path]) -> list[str | OSError]:
    """Returns each file's checksum, or the error that reading it gave. It reads several files at once."""

    def attempt(file: Path) -> str | OSError:
        try:
            return checksum(file)
        except OSError as error:
            return error

    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(attempt, files))


@functools.lru_cache(maxsize=16)  # Every save has the same tokenizer.json, which is slow to parse.
def _content_checksum(data: bytes, suffix: str) -> str:
    try:
        # Jinja ignores the line end that editors add to a file.
        text = json.dumps(json.loads(data), sort_keys=True) if suffix == ".json" else decode(data).removesuffix("\n")
        return xxhash.xxh3_64_hexdigest(text.encode())
    except (ValueError, RecursionError):
        return xxhash.xxh3_64_hexdigest(data)
