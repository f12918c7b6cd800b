"""Loads a function that the user named in the config."""

import functools
import hashlib
import importlib
import importlib.util
import reprlib
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from conf.errors import ConfigError, ResourceUnavailable, suggest
from conf.setting import MODULE_PREFIX, split_import_path

MAX_MESSAGE_CHARACTERS = 400


def load_import_path(text: str, key: str) -> Callable[..., Any]:
    """Returns the function that `text` names, as in `file.py:function`. Errors name the config key `key`."""
    located = split_import_path(text)
    if located is None:
        raise ConfigError(f"{key}={text} does not name a function. Write file.py:function or module.function.")
    return load_function(*located, key)


def check_file_exists(path: str, key: str) -> None:
    if not Path(path).is_file():
        raise ResourceUnavailable(f"There is no file {path}. Point {key} at a Python file.")


def load_module(path: str, key: str) -> ModuleType:
    """Imports `path`, which is a file or `pkg://module`, once. Errors name the config key `key`."""
    if not path.startswith(MODULE_PREFIX):
        check_file_exists(path, key)
    try:
        return _import(path)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f"{path}, line {lines[-1]}" if lines else path
        kind = ResourceUnavailable if isinstance(error, ModuleNotFoundError | OSError) else ConfigError
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        advice = f"Install {missing.partition('.')[0]}" if missing else "Fix it"
        raise kind(f"Cannot import {where}: {describe_error(error)}. {advice}, or change {key}.") from None


def describe_error(error: BaseException) -> str:
    """Returns an error's type and message as one short line."""
    if isinstance(error, SystemExit):
        return f"SystemExit: it called sys.exit({reprlib.repr(error.code)})"
    message = str(traceback.TracebackException(type(error), error, None))  # This survives a broken `__str__`.
    shown = " ".join(message[:MAX_MESSAGE_CHARACTERS].split())
    return f"{type(error).__name__}: {shown}{' [...]' if len(message) > MAX_MESSAGE_CHARACTERS else ''}".removesuffix(
        ": "
    )


def load_function(path: str, name: str, key: str) -> Callable[..., Any]:
    """Returns the callable `name` from the file or `pkg://module` at `path`. Errors name the config key `key`."""
    module = load_module(path, key)
    function = getattr(module, name, None)
    if not callable(function):
        defined = [known for known, value in vars(module).items() if callable(value) and not known.startswith("_")]
        raise ConfigError(f"{path} has no function {name}.{suggest(name, defined)} Define it, or change {key}.")
    return function


@functools.cache
def _import(path: str) -> ModuleType:
    if path.startswith(MODULE_PREFIX):
        return importlib.import_module(path.removeprefix(MODULE_PREFIX))
    # The module gets a unique name, so that a user's `math.py` shadows nothing.
    loader = SourceFileLoader(f"user_code_{hashlib.sha256(path.encode()).hexdigest()[:12]}", path)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(path).parent))  # The file may import its neighbours.
    loader.exec_module(module)
    return module
