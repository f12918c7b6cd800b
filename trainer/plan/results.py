"""Collects the results of the preflight checks. Checking goes on after a problem, so that one error lists them all."""

import enum
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from conf.errors import ConfigError, ResourceUnavailable, UnsupportedEnvironment

log = logging.getLogger(__name__)

T = TypeVar("T")


class CheckStatus(enum.IntEnum):
    """The status of a check, ordered from best to worst. TIGHT and OVERFLOWS rest on estimates, so they only warn."""

    HOLDS = enum.auto()
    TIGHT = enum.auto()
    OVERFLOWS = enum.auto()
    REFUSES = enum.auto()


@dataclass(frozen=True)
class CheckResult:
    """The result of one layout check: a parallelism rule that holds or fails, or a shortage of memory."""

    status: CheckStatus
    text: str
    keys: tuple[str, ...] = ()  # Any fix changes one of these config keys.
    excess: float = 0.0  # How far the limit is exceeded, as a fraction of the limit.


class CheckLog:
    """The problems that the checks found, what could not be checked, and the proposed fixes."""

    def __init__(self, strict: bool) -> None:
        """With `strict`, an unavailable resource counts as a problem, instead of as not checked."""
        self.strict = strict
        self.problems: list[str] = []
        self.unchecked: dict[str, str] = {}  # Maps what was not checked to the reason.
        self.fixes: list[str] = []  # Each is a line of overrides that gives a working layout.

    def attempt(self, what: str, check: Callable[..., T], *arguments: Any) -> T | None:
        """Returns `check(*arguments)`.

        If that raises `ConfigError`, records the error under `what` and returns None.
        """
        try:
            return check(*arguments)
        except ConfigError as error:
            self.note(what, error)
            return None

    def note(self, what: str, error: ConfigError) -> None:
        """Records an error as a problem.

        Unless `strict`, an unavailable resource only warns or counts as not checked.
        """
        if isinstance(error, UnsupportedEnvironment) and not self.strict:
            log.warning("On this machine the job would be refused. %s", error)
        elif isinstance(error, ResourceUnavailable) and not self.strict:
            self.unchecked[what] = str(error)
        elif str(error) not in self.problems:
            self.problems.append(str(error))

    def raise_if_failed(self) -> None:
        """Raises one `ConfigError` with all problems and the proposed fixes, if there is any problem."""
        if not self.problems:
            return
        lines = self.problems
        if len(lines) > 1:
            lines = [f"{len(lines)} problems.", *(f"- {problem}" for problem in lines)]
        if self.fixes:
            lines = [*lines, "The nearest layouts that work. Add one line to the command:"]
        raise ConfigError("\n".join([*lines, *(f"  {fix}" for fix in self.fixes)]))
