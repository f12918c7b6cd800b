"""Helpers for the cache folder, in which generated files are kept between runs, and for detecting changed files."""

import hashlib
import io
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

_SAMPLES, _SAMPLE_BYTES = 64, 2**16


def cache_dir() -> Path:
    return Path(os.environ.get("LOOKONCE_CACHE") or "~/.cache/lookonce").expanduser().absolute()


def create_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Creates `folder` with the contents that `fill` writes, unless it exists.

    The folder appears atomically, even if several processes race to create it.
    """
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        staging = Path(scratch, folder.name)
        staging.mkdir()
        fill(staging)
        try:
            staging.rename(folder)
        except OSError:
            if not folder.exists():
                raise


def fingerprint(file: Path) -> str:
    """Returns a SHA-256 of the file's size and of 64 evenly spaced blocks.

    That covers the whole of a file of up to 4 MiB, and is quick at any size.
    """
    with file.open("rb") as stream:
        return _sampled_hash(stream, file.stat().st_size)


def bytes_fingerprint(data: bytes) -> str:
    """Returns the `fingerprint` of a file that holds `data`."""
    return _sampled_hash(io.BytesIO(data), len(data))


def _sampled_hash(stream: BinaryIO, size: int) -> str:
    digest = hashlib.sha256(str(size).encode())
    for sample in range(_SAMPLES):
        stream.seek(max(size - _SAMPLE_BYTES, 0) * sample // (_SAMPLES - 1))
        digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()
