"""Keeps a working folder's own `conf`, `recipe` or `workers` from replacing LookOnce's in the processes that it starts.

Python and Ray put the working folder first on the import path. `trainer/__init__.py` does the same for the driver.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

ROOT = Path(__file__).parents[1]
USER_HOOK_VARIABLE = "LOOKONCE_RAY_SETUP_HOOK"
_NAMES = ("conf", "recipe", "workers")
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
