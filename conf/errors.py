"""The two ways a job ends badly, which have different exit statuses."""

from collections.abc import Iterable
from difflib import get_close_matches


class ConfigError(Exception):
    """The job cannot start as given. The message names the cause and the fix. Exit status 2."""


class ResourceUnavailable(ConfigError):
    """What is missing here may exist where the job will run. A plan lists it as not checked, and goes on."""


class Unusable(ResourceUnavailable):
    """What the job needs is out of reach in a way that no install script mends, so a plan warns of it."""


class RunFailure(Exception):
    """A started job cannot go on. The message says all that is known. Exit status 1."""


def suggest(typed: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    nearest = get_close_matches(typed, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


# Names from the first release, which users' recipes import.
Refusal = ConfigError
Unreachable = ResourceUnavailable
