"""Keeps a working folder's own packages from replacing LookOnce's of the same names in the processes that it starts.

Python and Ray put the working folder first on the import path. `trainer/__init__.py` does the same for the driver.
"""

import importlib
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path

ROOT = Path(__file__).parents[1]
_NAMES = ("conf", "recipe", "trainer", "workers")
_RUN_MODULE = (
    f"import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); import {', '.join(_NAMES)}; del sys.path[0]; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_command(module: str) -> list[str]:
    """Returns the command that runs one of LookOnce's modules, in place of `python -m MODULE`."""
    return [sys.executable, "-c", _RUN_MODULE, str(ROOT), module]


def are_shadowed() -> bool:
    """Returns whether a new process would find another package under one of LookOnce's names."""
    specs = (PathFinder.find_spec(name, [os.getcwd(), *sys.path]) for name in _NAMES)
    return any(spec and (not spec.origin or Path(spec.origin).parents[1].resolve() != ROOT.resolve()) for spec in specs)


def ray_setup_hook(users_hook: str | None) -> Callable[[], None]:
    """Returns a hook that makes a Ray worker import LookOnce's packages first, and then calls the user's own hook."""
    root, folder = str(ROOT), os.getcwd()

    # Ray sends a nested function by value. By name, the worker would look for it in the package that shadows ours.
    def set_up_worker() -> None:
        sys.path.insert(0, root)
        sys.path.append(folder)  # Ray adds it only later, when `recipe` has already looked for the user's modules.
        importlib.import_module("trainer")  # It imports the others.
        del sys.path[0]
        if users_hook:
            pkgutil.resolve_name(users_hook)()

    return set_up_worker
