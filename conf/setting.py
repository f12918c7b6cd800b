"""How one key of the schema is declared: its default, its meaning and the values it allows."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

MODULE_PREFIX = "pkg://"
HIDDEN = "<hidden>"  # Stands for a secret in a saved config.


def split_import_path(text: str) -> tuple[str, str] | None:
    """`file.py:name`, `module:name` or `module.name` -> the file or `pkg://module`, and the name."""
    place, _, name = text.rpartition(":" if ":" in text.removeprefix(MODULE_PREFIX) else ".")
    if not place or not name.isidentifier() or text.endswith(".py"):
        return None
    return (place if place.endswith(".py") or place.startswith(MODULE_PREFIX) else MODULE_PREFIX + place), name


@dataclass(frozen=True)
class Rule:
    doc: str
    choices: Sequence[object] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    is_path: bool = False
    or_import_path: bool = False  # Besides the choices, the user may name a function.

    def unmet_by(self, value: Any) -> str | None:
        """What `value` (or each item of it) should be, if it breaks the rule."""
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
    return field(default_factory=lambda: copy.deepcopy(default), metadata={"rule": Rule(doc, **limits)})


def section(kind: type) -> Any:
    return field(default_factory=kind)


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Every setting under `config`: its dotted key, the section that holds it, and its field."""
    for member in fields(config):
        value = getattr(config, member.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{member.name}.")
        else:
            yield prefix + member.name, config, member
