"""Writes `failures/<k>/` in the run folder, which records what every process was doing when a run failed."""

import itertools
import sys
import threading
import traceback
from pathlib import Path

from trainer.watchdog.monitored_executor import WorkerStatus

FAILURES = "failures"


def driver_stack() -> str:
    """Returns the stack of the driver's main thread, most recent call first."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return "\n".join(f'  File "{frame.filename}", line {frame.lineno} in {frame.name}' for frame in reversed(frames))


def save_failure_dump(run_folder: Path, cause: str, workers: list[WorkerStatus], stack: str) -> str:
    """Writes the cause and the stacks to a new folder, and returns a sentence that tells the user where they are."""
    folders = (run_folder / FAILURES / str(number) for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    files = {"cause": cause, "driver": stack} | {
        f"{worker.pool}_rank{worker.rank}": _describe(worker) for worker in workers
    }
    try:
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / f"{name}.txt").write_text(f"{text}\n", encoding="utf-8")
    except OSError as error:
        return f"The stacks could not be saved: {error}"
    return f"Each rank's stack and last collective are in {folder}"


def _describe(worker: WorkerStatus) -> str:
    parts = [f"Roles: {', '.join(worker.roles) or 'none yet'}\nBusy with: {worker.phase or 'nothing'}"]
    for process in worker.processes:
        stacks = "\n\n".join(
            stack for stack in process.stacks.strip().split("\n\n") if "<no Python frame>" not in stack
        )
        state = "on a node that does not answer" if worker.is_cut_off else process.state
        parts.append(
            f"{process.kind}, pid {process.pid} on {process.host}: {state}, after {process.ticks} units of work\n"
            f"Last collective: {process.collective or 'no answer'}\n\n{stacks or 'No stack.'}"
        )
    return "\n\n".join(parts)
