"""References to large values, such as pixels, which are sent to workers in place of the values."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

T_co = TypeVar("T_co", covariant=True)


class ObjectRef(Protocol[T_co]):
    """A reference to a large value that is stored once and fetched only by the workers that need it."""

    def get(self) -> T_co: ...


@dataclass(frozen=True)
class LocalRef(Generic[T_co]):
    """An `ObjectRef` that holds the value itself, for use within one process."""

    value: T_co

    def get(self) -> T_co:
        return self.value
