"""Keeps one converted copy of each data file or archive, under `$LOOKONCE_CACHE/data`."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from conf.paths import cache_dir, create_once, fingerprint


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def stamp(path: str) -> tuple[int, ...]:
    """Returns numbers that change when a file is written or replaced, even if its modification time is kept."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def content_hash(path: str) -> str:
    """Returns a file's SHA-256, which is remembered for as long as the file is untouched."""
    # Some mounted object stores keep no true times, so samples of the content are compared too.
    memo, current = _home(path) / "sha256", digest(stamp(path), fingerprint(Path(path)))
    with contextlib.suppress(OSError, ValueError):
        remembered, seen = memo.read_text(encoding="ascii").split()
        if seen == current:
            return remembered
    with open(path, "rb") as file:
        result = hashlib.file_digest(file, "sha256").hexdigest()
    memo.parent.mkdir(parents=True, exist_ok=True)
    memo.write_text(f"{result} {current}", encoding="ascii")
    return result


def cached_copy(path: str, version: str, fill: Callable[[Path], None]) -> Path:
    """Returns the folder that `fill` wrote for this version of a file, and removes those of its other versions."""
    folder = _home(path) / version[:16]
    if not folder.exists():
        try:
            create_once(folder, fill)
        except OSError:
            if not folder.exists():  # A job that finishes first removes the others' unfinished copies.
                raise
        for other in folder.parent.iterdir():
            if other != folder and other.is_dir():
                shutil.rmtree(other, ignore_errors=True)
    return folder


def _home(path: str) -> Path:
    root, file = cache_dir() / "data", Path(path)
    # The copy of a file from an unpacked archive goes when that version of the archive does.
    parent = file.parent / ".copies" if file.is_relative_to(root) else root
    return parent / f"{file.name[-50:]}-{digest(path)[:16]}"
