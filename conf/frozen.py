"""Makes a composed config read-only."""

from dataclasses import FrozenInstanceError, fields, replace
from typing import Any, TypeVar


class Section:
    """The base class of every config section. After `freeze`, assigning to a key raises an error.

    A frozen dataclass would not do: OmegaConf could not merge into it, and a section could not be filled in by hand.
    """

    __slots__ = ("_is_frozen",)  # A slot keeps the flag out of `vars`.

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, "_is_frozen", False):
            raise FrozenInstanceError(f"Cannot set {name}: the config is frozen. Change a `copy.deepcopy` of it.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the flag out, so that a copy, such as the one that a worker unpickles, can be changed."""
        return vars(self)


SectionT = TypeVar("SectionT", bound=Section)


def freeze(config: SectionT) -> SectionT:
    """Freezes a section and all sections in it, and returns it."""
    section: Any = config
    for member in fields(section):
        if isinstance(value := getattr(config, member.name), Section):
            freeze(value)
    object.__setattr__(config, "_is_frozen", True)
    return config


def with_values(config: SectionT, values: dict[str, Any]) -> SectionT:
    """Returns a frozen copy of a config in which the given dotted keys have new values."""
    changed: Any = config
    for key, value in values.items():
        name, _, rest = key.partition(".")
        changed = replace(changed, **{name: with_values(getattr(changed, name), {rest: value}) if rest else value})
    return freeze(changed)
