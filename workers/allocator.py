"""The settings of PyTorch's memory allocator, which differ between a rank and its engine's process."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch

_CUDA_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_VARIABLES = (*_CUDA_VARIABLES, "PYTORCH_NPU_ALLOC_CONF")
# Rows never have the same length twice, which fragments fixed segments. The second setting keeps pinned blocks from
# being rounded up to a power of two; an older PyTorch may reject it.
_FOR_RANKS = "expandable_segments:True" + ",pinned_max_round_threshold_mb:1" * (torch.__version__ >= "2.14")


def set_cuda_defaults() -> None:
    """Sets up a rank's allocator, unless the user has."""
    if not any(map(os.environ.get, _CUDA_VARIABLES)):
        os.environ[_CUDA_VARIABLES[0]] = _FOR_RANKS
        torch._C._accelerator_setAllocatorSettings(_FOR_RANKS)  # PyTorch may have read the variable by now.


def for_engine(environment: dict[str, str], sleeps: bool) -> dict[str, str]:
    """Takes a rank's defaults out of an environment. An engine that sleeps cannot have expandable segments at all."""
    own = {name: value for name, value in environment.items() if (name, value) != (_CUDA_VARIABLES[0], _FOR_RANKS)}
    return own | {name: _without_expandable_segments(own[name]) for name in _VARIABLES if sleeps and name in own}


@contextlib.contextmanager
def fixed_segments() -> Iterator[None]:
    """For memory that another process maps: sharing an expandable segment takes a call that containers forbid."""
    settings = next(filter(None, map(os.environ.get, _CUDA_VARIABLES)), "")
    if (fixed := _without_expandable_segments(settings)) == settings:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(fixed)
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def _without_expandable_segments(settings: str) -> str:
    return re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", settings)
