"""Progress bars, which are drawn only on a terminal so that log files stay readable."""

import contextlib
import threading
from collections.abc import Iterator

from tqdm import tqdm

REDRAW_EVERY_S = 1.0


@contextlib.contextmanager
def progress_bar(title: str, total: int, unit: str, done: int = 0, hidden: bool = False) -> Iterator[tqdm]:
    """Yields a bar whose clock keeps running while the driver waits for a worker, and erases it afterwards."""
    closed = threading.Event()
    with tqdm(desc=title, total=total, unit=unit, initial=done, leave=False, disable=hidden or None) as bar:

        def redraw() -> None:
            while not bar.disable and not closed.wait(REDRAW_EVERY_S):
                bar.refresh()

        thread = threading.Thread(target=redraw, name="progress bar", daemon=True)
        thread.start()
        try:
            yield bar
        finally:
            closed.set()
            thread.join()
