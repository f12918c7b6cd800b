"""Checks each fast path at its first use in a process, and remembers those that failed."""

import logging
from collections.abc import Callable

from torch import Tensor

log = logging.getLogger(__name__)

_MAX_CAUSE_LENGTH = 500  # A compiler's error may quote a whole kernel.
_causes: dict[str, str | None] = {}  # By name. None means that the check passed.


class Mismatch(Exception):
    """A fast path's result differs from the plain path's."""


def is_usable(name: str, check: Callable[[], None]) -> bool:
    """Returns whether a fast path may be used. `check` runs once per process and name, and raises if it may not.

    A failure is logged as a warning and goes into the run's manifest. The caller must then take the plain path.
    """
    if name not in _causes:
        try:
            check()
            _causes[name] = None
        except Exception as error:  # Compilers and drivers raise errors of many classes.
            _causes[name] = " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_CAUSE_LENGTH]
            log.warning("Using the slower plain path, since the check of %s failed. %s", name, _causes[name])
    return _causes[name] is None


def assert_close(actual: Tensor, expected: Tensor, max_mismatch: float, what: str = "result") -> None:
    """Raises `Mismatch` unless the tensors are finite and within `max_mismatch` of each other in relative norm."""
    if actual.shape != expected.shape:
        raise Mismatch(f"Its {what} has the shape {list(actual.shape)}, and the plain path's {list(expected.shape)}.")
    actual, expected = actual.detach().float(), expected.detach().float()
    mismatch = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    if not mismatch <= max_mismatch:
        raise Mismatch(
            f"Its {what} is {mismatch:.2g} from the plain path's in relative norm, and {max_mismatch} is allowed."
        )


def failures() -> dict[str, str]:
    """Returns the cause of each failed check in this process, by the fast path's name."""
    return {name: cause for name, cause in _causes.items() if cause is not None}
