"""Runs a function on the traced GPU, in a child process."""

import functools
import unittest
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import BaseContext
from typing import Any, TypeVar

import torch

from tests.support.ranks import FORKS
from tests.support.traced_gpu.runtime import install
from tests.support.traced_gpu.self_check import self_check

T = TypeVar("T")


class Untraceable(unittest.SkipTest):
    """The self-check failed. A test that meets this is skipped."""


def run_traced(function: Callable[..., T], *arguments: Any, processes: BaseContext = FORKS) -> T:
    """Returns `function(gpu, *arguments)`, or raises its error. The function must be at the top level of a module."""
    if reason := why_untraceable(processes):
        raise Untraceable(f"The traced GPU does not work with PyTorch {torch.__version__}. {reason}")
    return _run_in_child(processes, function, arguments)


@functools.cache
def why_untraceable(processes: BaseContext) -> str | None:
    try:
        _run_in_child(processes, self_check, ())
    except Exception as error:  # Also a crash of the child, as a change in PyTorch's C++ classes could cause.
        return f"{type(error).__name__}: {error}"
    return None


def _run_in_child(processes: BaseContext, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    with ProcessPoolExecutor(1, processes) as child:
        return child.submit(_install_and_call, function, arguments).result()


def _install_and_call(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    return function(install(), *arguments)
