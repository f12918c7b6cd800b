"""Names a run's temporary files after the run, so that the next run in its folder can remove what a kill left.

Every such name has the form `lookonce-<kind>-<session id>`, and may go on. A session's id starts with its run's.
"""

import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_run_id = ""


def memory_folder() -> Path:
    """Returns /dev/shm, or the temporary folder where that cannot be written."""
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())


def new_session_id() -> str:
    return _run_id + secrets.token_hex(8)


def remove(owner_id: str, temporary_folder: str | None = None) -> None:
    """Removes the temporary files on this node of one session, or of all of a run's sessions."""
    assert owner_id, "An empty id would match the files of every run."
    for folder in (Path(temporary_folder or tempfile.gettempdir()), memory_folder()):
        for path in folder.glob(f"*lookonce-*-{owner_id}*"):
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextlib.contextmanager
def recording_run(run_folder: Path) -> Iterator[None]:
    """Removes what dead runs of this run folder left on this machine, and records this run until it ends.

    The record is not in the run folder, which may not exist yet, and of which a copy may be resumed while it runs.
    """
    global _run_id
    prefix = f"lookonce-run-{hashlib.sha256(os.fsencode(run_folder.resolve())).hexdigest()[:16]}-"
    for earlier in list(memory_folder().glob(f"{prefix}?*")):
        with contextlib.suppress(OSError), earlier.open() as record:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This fails while that run is alive.
            if earlier.stat().st_uid == os.getuid():
                remove(earlier.name.removeprefix(prefix), record.read())
    _run_id = run_id = secrets.token_hex(8)
    with (memory_folder() / f"{prefix}{run_id}").open("x") as record:
        try:
            fcntl.flock(record, fcntl.LOCK_EX)
            print(tempfile.gettempdir(), end="", file=record, flush=True)
            yield
        finally:
            _run_id = ""
            remove(run_id)
