"""A worker process's heartbeat, kept in files that `node_probe` can read even while the process is frozen.

Engines' processes may have another Python environment, so this imports only the standard library.
"""

import faulthandler
import fcntl
import mmap
import os
import signal
import sys
import threading
from pathlib import Path

from workers.liveness import progress
from workers.liveness.flight_recorder import last_collective
from workers.liveness.leftovers import memory_folder

STACK_SIGNAL = signal.SIGUSR2
COUNTERS_BYTES = 16  # There are two 64-bit counters: units of work, and finished calls.
WORKER = "worker"  # The kind of a pool's processes. Every other kind is a worker's child.
HEARTBEAT_VARIABLE = "LOOKONCE_HEARTBEAT"
_REQUEST_POLL_S = 0.1


def heartbeat_folder(session_id: str) -> Path:
    """Returns the folder on this node that holds a session's heartbeat files.

    It is in memory where possible, because a write to a mapped file on a full disk kills the process.
    """
    return memory_folder() / f"lookonce-watch-{session_id}"


class Heartbeat:
    """Exposes this process's progress counters in a memory-mapped file, and its stacks and last collective on request.

    The process holds a lock on the file, which shows that it is alive.
    """

    current: "Heartbeat | None" = None  # Under the inline executor, one process has several heartbeats.

    def __init__(self, folder: Path, pool: str, rank: int, kind: str = WORKER) -> None:
        self.folder, self.pool, self.rank = folder, pool, rank
        folder.mkdir(mode=0o700, exist_ok=True)
        self._stack = (folder / f"{os.getpid()}.stack").open("ab")
        faulthandler.register(STACK_SIGNAL, self._stack)  # This handler needs no GIL.
        staging = folder / f"{pool}.{rank}.{kind}.{os.getpid()}.staging"
        staging.write_bytes(bytes(COUNTERS_BYTES))
        self._file = staging.open("r+b")
        fcntl.lockf(self._file, fcntl.LOCK_EX)  # The lock ends with the process, so a reused pid cannot mislead.
        self._counts = memoryview(mmap.mmap(self._file.fileno(), COUNTERS_BYTES)).cast("Q")
        staging.rename(staging.with_suffix(".heartbeat"))
        self._closed = threading.Event()
        threading.Thread(target=self._report_collective, name="heartbeat", daemon=True).start()
        self._seen_modules: set[str] = set()
        sys.meta_path.insert(0, self)
        self.make_current()

    def make_current(self) -> None:
        """Makes `progress.tick` and newly started children report to this heartbeat."""
        Heartbeat.current = self
        progress.set_counter(self._counts)

    def count_finished_call(self) -> None:
        self._counts[1] += 1

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        """Counts the first import of each module as progress, since libraries import much at their first use.

        This is an import hook that never finds a module itself.
        """
        if name not in self._seen_modules:
            self._seen_modules.add(name)
            progress.tick()

    def close(self) -> None:
        Heartbeat.current = None
        self._closed.set()
        sys.meta_path.remove(self)
        faulthandler.unregister(STACK_SIGNAL)
        self._stack.close()
        self._file.close()

    def _report_collective(self) -> None:
        """Waits until `node_probe.examine` asks for this process's stack, then writes its last collective to a file.

        This thread can run while the rank waits in a collective, since that releases the GIL.
        """
        request = self.folder / f"{os.getpid()}.request"
        while not self._closed.wait(_REQUEST_POLL_S):
            if request.exists():
                staging = request.with_suffix(f".{self.pool}")
                staging.write_text(last_collective(before_ns=int(request.read_text())))
                staging.rename(request.with_suffix(".collective"))
                return


def environment_for_child() -> dict[str, str]:
    """Returns the environment variables that let a child of this worker be watched, and its own children be found."""
    heartbeat = Heartbeat.current
    return {
        HEARTBEAT_VARIABLE: f"{heartbeat.pool}:{heartbeat.rank}:{heartbeat.folder}" if heartbeat else "",
        # vLLM and SGLang rename their processes with setproctitle, which would otherwise erase /proc/PID/environ.
        "SPT_NOENV": "1",
    }


def forget_child(pid: int) -> None:
    """Removes the heartbeat files of a child that has ended and will be replaced."""
    for pattern in (f"*.{pid}.heartbeat", f"{pid}.*"):
        for file in Heartbeat.current.folder.glob(pattern) if Heartbeat.current else ():
            file.unlink(missing_ok=True)


def start_child_heartbeat(kind: str) -> None:
    """Starts a heartbeat in a worker's child process, whose progress and stack then count as that worker's."""
    if identity := os.environ.get(HEARTBEAT_VARIABLE):
        pool, rank, folder = identity.split(":", 2)
        Heartbeat(Path(folder), pool, int(rank), kind)
