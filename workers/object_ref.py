"""Handles on large values, which travel in their place."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

T_co = TypeVar("T_co", covariant=True)


class ObjectRef(Protocol[T_co]):
    """A large value that is stored once and fetched only by the workers that need it."""

    def get(self) -> T_co: ...


@dataclass(frozen=True)
class LocalRef(Generic[T_co]):
    value: T_co

    def get(self) -> T_co:
        return self.value
