"""Ends a command's process."""

import os
import sys
import threading

EXIT_WITHIN_S = 10


def exit_by_force_if_stuck(status: int) -> None:
    """Exits, by force if need be. Python waits for every thread, and one may be stuck for good on a hung disk."""
    sys.stdout.flush()
    deadline = threading.Timer(EXIT_WITHIN_S, os._exit, [status])
    deadline.daemon = True
    deadline.start()
    sys.exit(status)
