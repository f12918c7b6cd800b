"""A worker process's signs of life, in files that can be read while it is frozen. `node` reads them.

Engines' processes may have another Python environment, so this imports only the standard library.
"""

import faulthandler
import fcntl
import mmap
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

from workers.liveness import progress
from workers.liveness.flight_recorder import last_collective

STACK_SIGNAL = signal.SIGUSR2
SIZE = 16  # Two counts: units of work, and calls answered.
WORKER = "worker"  # The kind of process that a pool consists of. Others are the children of one.
VARIABLE = "LOOKONCE_PULSE"
_ANSWER_POLL_S = 0.1


def folder_of(watch: str) -> Path:
    """On this node. In memory where possible: a write to a mapped file on a full disk kills the process."""
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir(), f"lookonce-watch-{watch}")


class Heartbeat:
    current: "Heartbeat | None" = None  # Inline, one process stands for several.

    def __init__(self, folder: Path, pool: str, rank: int, kind: str = WORKER) -> None:
        self.folder, self.pool, self.rank = folder, pool, rank
        folder.mkdir(mode=0o700, exist_ok=True)
        self._stack = (folder / f"{os.getpid()}.stack").open("ab")
        faulthandler.register(STACK_SIGNAL, self._stack)  # It needs no GIL.
        draft = folder / f"{pool}.{rank}.{kind}.{os.getpid()}.draft"
        draft.write_bytes(bytes(SIZE))
        self._file = draft.open("r+b")
        fcntl.lockf(self._file, fcntl.LOCK_EX)  # It ends with the process, so a reused pid cannot mislead.
        self._counts = memoryview(mmap.mmap(self._file.fileno(), SIZE)).cast("Q")
        draft.rename(draft.with_suffix(".pulse"))
        self._closed = threading.Event()
        threading.Thread(target=self._answer, name="pulse", daemon=True).start()
        self._sought: set[str] = set()
        sys.meta_path.insert(0, self)
        self.make_current()

    def make_current(self) -> None:
        Heartbeat.current = self
        progress.count_in(self._counts)

    def count_answer(self) -> None:
        self._counts[1] += 1

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        """Finds nothing. Libraries import much at their first use, and each module is progress, once."""
        if name not in self._sought:
            self._sought.add(name)
            progress.tick()

    def close(self) -> None:
        Heartbeat.current = None
        self._closed.set()
        sys.meta_path.remove(self)
        faulthandler.unregister(STACK_SIGNAL)
        self._stack.close()
        self._file.close()

    def _answer(self) -> None:
        """Once its stack was asked for. A rank that waits in a collective has released the GIL."""
        question = self.folder / f"{os.getpid()}.question"
        while not self._closed.wait(_ANSWER_POLL_S):
            if question.exists():
                draft = question.with_suffix(f".{self.pool}")
                draft.write_text(last_collective(before_ns=int(question.read_text())))
                draft.rename(question.with_suffix(".collective"))
                return


def environment_for_child() -> dict[str, str]:
    pulse = Heartbeat.current
    return {VARIABLE: f"{pulse.pool}:{pulse.rank}:{pulse.folder}" if pulse else ""}


def forget_child(pid: int) -> None:
    """Once it has ended, and another will take its place."""
    for pattern in (f"*.{pid}.pulse", f"{pid}.*"):
        for file in Heartbeat.current.folder.glob(pattern) if Heartbeat.current else ():
            file.unlink(missing_ok=True)


def start_child_heartbeat(kind: str) -> None:
    """In a worker's child: its progress and its stack count as that worker's."""
    if place := os.environ.get(VARIABLE):
        pool, rank, folder = place.split(":", 2)
        Heartbeat(Path(folder), pool, int(rank), kind)
