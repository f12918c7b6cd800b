"""Output that outlives its reader: Ctrl-C ends a `tee` too, and the run has yet to finish its step and save."""

import io
import sys
from typing import Any


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def outlive_readers() -> None:
    """For the rest of the process."""
    for name in ("stdout", "stderr"):
        if old := getattr(sys, name):
            old.flush()
            file = io.BufferedWriter(_Forgiving(old.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(file, old.encoding, old.errors, line_buffering=True))
