"""Where generated checkpoints and data are kept between runs."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path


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
