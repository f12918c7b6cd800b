"""The errors that end a job: `ConfigError` before it starts, and `RunFailure` after. Their exit statuses differ."""

from collections.abc import Iterable
from difflib import get_close_matches


class ConfigError(Exception):
    """The job cannot start as given. The message names the cause and the fix. Exit status 2."""


class ResourceUnavailable(ConfigError):
    """Something that the job needs is missing here, but may exist where the job will run.

    `trainer.plan` lists it as not checked, and goes on.
    """


class UnsupportedEnvironment(ResourceUnavailable):
    """This machine cannot run the job, and no install script would change that. `trainer.plan` warns of it."""


class RunFailure(Exception):
    """A started job cannot go on. The message holds all that is known of the cause. Exit status 1."""


def suggest(typed: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the closest known name, or an empty string if none is close."""
    nearest = get_close_matches(typed, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


# Users' recipes import these names, which the first release had.
Refusal = ConfigError
Unreachable = ResourceUnavailable
