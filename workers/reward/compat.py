"""Lets users' files import `swift.*`, `slime.*` and `verl.*` without those installed.

The few names that rewards use are real. Any other can be imported, subclassed and registered
into, as plugin files do for classes that a run never uses; only calling one is an error.
"""

import enum
import functools
import importlib.abc
import importlib.machinery
import importlib.metadata
import logging
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

from workers.reward.builtin import load_built_in

orms: dict[str, Any] = {}
_GRADER_PACKAGES = ("verl.utils.reward_score", "slime.rollout.rm_hub")


class ORM:
    """ms-swift's base class of rewards."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


class MathAccuracy(ORM):
    """ms-swift's `accuracy`, which plugins subclass or call."""

    def __call__(self, completions: list[str], solution: list[Any], **_: Any) -> list[float]:
        grade = load_built_in("accuracy")
        scores = (
            grade(solution_str=text, ground_truth=answer) for text, answer in zip(completions, solution, strict=True)
        )
        return [score["score"] if isinstance(score, dict) else score for score in scores]


class Format(ORM):
    """ms-swift's `format`, which plugins subclass or call."""

    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        return [load_built_in("format")(solution_str=text) for text in completions]


class _Logger(logging.LoggerAdapter[logging.Logger]):
    def __init__(self) -> None:
        super().__init__(logging.getLogger("swift"))
        self.warning_once, self.info_once = functools.cache(self.warning), functools.cache(self.info)


@dataclass
class Sample:
    """The sample that slime's rewards and environments receive."""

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
    multimodal_inputs: dict[str, Any] | None = None  # Only an environment gets the row's `images` here.


class MessageText(str):
    """A message's text, as ms-swift passes it, that can also be read as TRL's `[{"role": ..., "content": ...}]`."""

    role = "assistant"

    @classmethod
    def of(cls, role: str, text: str) -> Self:
        message = cls(text)
        message.role = role
        return message

    def __getitem__(self, index: Any) -> str:
        if index not in (0, -1):
            return str(self)[index]
        character = _CharacterOrMessage(str(self)[index] if self else "")
        character.message = {"role": self.role, "content": str(self)}
        return character


class _CharacterOrMessage(str):
    """The first or last character of a `MessageText`, which also has the message's keys."""

    message: dict[str, str]

    def __getitem__(self, key: Any) -> str:
        return self.message[key] if isinstance(key, str) else str(self)[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


def _leave_undecorated(function: Any = None, *_: Any, **__: Any) -> Any:
    """Stands for a decorator that has nothing to do here, with or without arguments."""
    return function if callable(function) else _leave_undecorated


_IMPLEMENTED: dict[str, dict[str, Any]] = {
    "swift": {
        "ORM": ORM,
        "AsyncORM": ORM,
        "MathAccuracy": MathAccuracy,
        "Format": Format,
        "orms": orms,
        "get_logger": lambda *_, **__: _Logger(),
    },
    "slime": {"Sample": Sample},
    "verl": {"rollout_trace_op": _leave_undecorated, "function_tool": _leave_undecorated},
}


class _Stub(type):
    """The metaclass of stubs for unimplemented names. A stub can be imported and subclassed, but calling it raises."""

    origin: str

    def __call__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"{cls.origin} is not available in LookOnce. Write the code without it.")

    def __getattr__(cls, name: str) -> Any:
        return _make_stub(cls.origin, name)

    def __getitem__(cls, _: Any) -> Any:
        return cls

    def __setitem__(cls, *_: Any) -> None:
        """Ignores a registration that nothing in this process looks up."""


def is_stub(code: Any) -> bool:
    """Returns whether `code` is a name that is not implemented, or a subclass of one."""
    return isinstance(code, _Stub)


def _make_stub(parent: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Stub(name, (), {"origin": f"{parent}.{name}"})


class ShimImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports any module of the given packages as a shim."""

    def __init__(self, packages: set[str]) -> None:
        self.packages = packages

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        is_shimmed = name.split(".")[0] in self.packages
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_shimmed else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(_IMPLEMENTED.get(name.split(".")[0], {}), __getattr__=functools.partial(_make_stub, name))
        if name.startswith(_GRADER_PACKAGES):
            from workers.reward import peer_graders  # Their libraries load only for a file that imports them.

            vars(module).update(peer_graders.names_in(name))


def install() -> None:
    """Makes `swift.*` and `slime.*` import as these shims, and `verl.*` too unless verl is installed.

    The shims take precedence over an installed ms-swift, whose `orms` would be a second registry.
    """
    if not any(isinstance(finder, ShimImporter) for finder in sys.meta_path):
        has_verl = any(importlib.metadata.distributions(name="verl"))
        sys.meta_path.insert(0, ShimImporter({*_IMPLEMENTED} - {"verl"} if has_verl else {*_IMPLEMENTED}))
