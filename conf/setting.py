"""Declares one key of the schema, with its default, its description and the values that it allows."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

MODULE_PREFIX = "pkg://"
HIDDEN = "<hidden>"  # This replaces a secret in a saved config.


def split_import_path(text: str) -> tuple[str, str] | None:
    """Splits `file.py:name`, `module:name` or `module.name` into the file or `pkg://module`, and the name.

    Returns None if the text is not an import path.
    """
    location, _, name = text.rpartition(":" if ":" in text.removeprefix(MODULE_PREFIX) else ".")
    if not location or not name.isidentifier() or text.endswith(".py"):
        return None
    return (
        location if location.endswith(".py") or location.startswith(MODULE_PREFIX) else MODULE_PREFIX + location
    ), name


@dataclass(frozen=True)
class Rule:
    """A key's description, and the constraints on its value."""

    doc: str
    choices: Sequence[object] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    is_path: bool = False
    or_import_path: bool = False  # Besides the choices, the user may name a function.
    by_plan: bool = False  # If it is null, the plan chooses a value by the free memory.

    def unmet_by(self, value: Any) -> str | None:
        """Returns what `value` should be ("at least 1") if it breaks a constraint, and otherwise None.

        A list is checked item by item.
        """
        if isinstance(value, list):
            return next(filter(None, map(self.unmet_by, value)), None)
        if HIDDEN in str(value):
            return f"whole again, by typing what the saved config shows as {HIDDEN}"
        if value is None:
            return None
        if self.or_import_path and split_import_path(value):
            return None
        if self.choices and value not in self.choices:
            return "one of " + ", ".join(map(str, self.choices)) + (", or file.py:function" * self.or_import_path)
        if isinstance(value, float) and not math.isfinite(value):
            return "a finite number"
        if self.at_least is not None and value < self.at_least:
            return f"at least {self.at_least}"
        if self.above is not None and value <= self.above:
            return f"above {self.above}"
        if self.at_most is not None and value > self.at_most:
            return f"at most {self.at_most}"
        if self.below is not None and value >= self.below:
            return f"below {self.below}"
        return None


def setting(default: Any, doc: str, **limits: Any) -> Any:
    """Declares a config key as a dataclass field. `limits` are fields of `Rule`."""
    return field(default_factory=lambda: copy.deepcopy(default), metadata={"rule": Rule(doc, **limits)})


def section(kind: type) -> Any:
    """Declares a nested config section as a dataclass field."""
    return field(default_factory=kind)


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Yields the dotted key, the enclosing section and the dataclass field of every setting under `config`."""
    for member in fields(config):
        value = getattr(config, member.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{member.name}.")
        else:
            yield prefix + member.name, config, member
