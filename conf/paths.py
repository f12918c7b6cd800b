"""Where generated files are kept between runs, and how to tell whether a file is still the same."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_SAMPLES, _SAMPLE_BYTES = 64, 2**16


def cache_dir() -> Path:
    return Path(os.environ.get("LOOKONCE_CACHE") or "~/.cache/lookonce").expanduser().absolute()


def create_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Make `folder` unless it exists. It appears whole or not at all, even if processes race."""
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir()
        fill(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise


def fingerprint(file: Path) -> str:
    """SHA-256 of the size and of 64 evenly spaced blocks: all of a file up to 4 MiB, and quick for any."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as stream:
        for sample in range(_SAMPLES):
            stream.seek(max(size - _SAMPLE_BYTES, 0) * sample // (_SAMPLES - 1))
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()
