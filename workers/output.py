"""Keeps a closed output pipe from ending the run. Ctrl-C ends a `tee` too, while the run has yet to save."""

import io
import sys
from typing import Any


class _BrokenPipeTolerantFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def ignore_broken_pipes() -> None:
    """Makes stdout and stderr discard what is written to a broken pipe, for the rest of the process."""
    for name in ("stdout", "stderr"):
        if old := getattr(sys, name):
            old.flush()
            file = io.BufferedWriter(_BrokenPipeTolerantFile(old.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(file, old.encoding, old.errors, line_buffering=True))
