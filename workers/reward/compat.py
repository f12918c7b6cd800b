"""Lets reward files import `swift.*` and `slime.*` without either installed.

The few names that rewards use are real. Any other can be imported, subclassed and registered
into, as plugin files do for classes that a run never uses; only calling one is an error.
"""

import enum
import functools
import importlib.abc
import importlib.machinery
import logging
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

orms: dict[str, Any] = {}


class ORM:
    """ms-swift's base class of rewards."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


class _Logger(logging.LoggerAdapter[logging.Logger]):
    def __init__(self) -> None:
        super().__init__(logging.getLogger("swift"))
        self.warning_once, self.info_once = functools.cache(self.warning), functools.cache(self.info)


@dataclass
class Sample:
    """The sample that a slime-style reward receives."""

    class Status(enum.Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"

    prompt: str
    response: str
    label: Any
    metadata: dict[str, Any]
    tokens: list[int]
    response_length: int
    status: Status


_IMPLEMENTED: dict[str, dict[str, Any]] = {
    "swift": {"ORM": ORM, "AsyncORM": ORM, "orms": orms, "get_logger": lambda *_, **__: _Logger()},
    "slime": {"Sample": Sample},
}


class _Stub(type):
    """The metaclass of stubs for unimplemented names. A stub can be imported and subclassed, but calling it raises."""

    origin: str

    def __call__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"{cls.origin} is not available in LookOnce. Write the reward without it.")

    def __getattr__(cls, name: str) -> Any:
        return _make_stub(cls.origin, name)

    def __getitem__(cls, _: Any) -> Any:
        return cls

    def __setitem__(cls, *_: Any) -> None:
        """Ignores the registration of a scheduler or an environment, since nothing here looks one up."""


def _make_stub(parent: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Stub(name, (), {"origin": f"{parent}.{name}"})


class _ShimImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return (
            importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in _IMPLEMENTED else None
        )

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            _IMPLEMENTED[module.__name__.split(".")[0]], __getattr__=lambda name: _make_stub(module.__name__, name)
        )


def install() -> None:
    """Makes `swift.*` and `slime.*` import as these shims.

    The shims take precedence over an installed copy, whose `orms` would be a second registry.
    """
    if not any(isinstance(finder, _ShimImporter) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ShimImporter())
