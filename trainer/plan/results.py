"""What the checks find. They go on past a problem, so that one refusal names all of them."""

import enum
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from conf.errors import ConfigError, ResourceUnavailable, Unusable

log = logging.getLogger(__name__)

T = TypeVar("T")


class CheckStatus(enum.IntEnum):
    """From good to bad. The middle two rest on estimates, and only warn."""

    HOLDS = enum.auto()
    TIGHT = enum.auto()
    OVERFLOWS = enum.auto()
    REFUSES = enum.auto()


@dataclass(frozen=True)
class CheckResult:
    """About the layout: a rule that holds or does not, or memory that is short."""

    verdict: CheckStatus
    text: str
    keys: tuple[str, ...] = ()  # Any cure changes one of these.
    excess: float = 0.0  # How far off it is, as a share of the limit.


class CheckResults:
    def __init__(self, strict: bool) -> None:
        """If `strict`, what is out of reach is a problem too."""
        self.strict = strict
        self.problems: list[str] = []
        self.unchecked: dict[str, str] = {}  # The reason, by what was not checked.
        self.fixes: list[str] = []  # Each is the overrides of a layout that works.

    def attempt(self, what: str, check: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return check(*arguments)
        except ConfigError as refusal:
            self.note(what, refusal)
            return None

    def note(self, what: str, refusal: ConfigError) -> None:
        if isinstance(refusal, Unusable) and not self.strict:
            log.warning("On this machine the job would be refused. %s", refusal)
        elif isinstance(refusal, ResourceUnavailable) and not self.strict:
            self.unchecked[what] = str(refusal)
        elif str(refusal) not in self.problems:
            self.problems.append(str(refusal))

    def refuse_if_any(self) -> None:
        if not self.problems:
            return
        lines = self.problems
        if len(lines) > 1:
            lines = [f"{len(lines)} problems.", *(f"- {problem}" for problem in lines)]
        if self.fixes:
            lines = [*lines, "The nearest layouts that work. Add one line to the command:"]
        raise ConfigError("\n".join([*lines, *(f"  {fix}" for fix in self.fixes)]))
