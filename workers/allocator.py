"""The settings of PyTorch's memory allocator, which differ between a rank and its engine's process."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch

_CUDA_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_VARIABLES = (*_CUDA_VARIABLES, "PYTORCH_NPU_ALLOC_CONF")
# Packed sequences never have the same length twice, which fragments fixed segments.
_EXPANDABLE = "expandable_segments:True"
# By default, pinned blocks are rounded up to a power of two. An engine's older PyTorch may reject this setting.
_EXACT_PINNED_SIZES = ",pinned_max_round_threshold_mb:1" * (torch.__version__ >= "2.14")


def set_cuda_defaults() -> None:
    """Configures a rank's CUDA allocator, with expandable segments unless the user gave allocator settings."""
    variable = next(filter(os.environ.get, _CUDA_VARIABLES), _CUDA_VARIABLES[0])
    settings = os.environ.get(variable) or _EXPANDABLE
    os.environ[variable] = settings if "pinned_max" in settings else settings + _EXACT_PINNED_SIZES
    torch._C._accelerator_setAllocatorSettings(os.environ[variable])  # PyTorch may have read the variable by now.


def allocator_environment(environment: dict[str, str], sleeps: bool) -> dict[str, str]:
    """Returns `environment` without the allocator defaults of a rank, for an engine's process.

    If the engine `sleeps`, expandable segments are turned off even where the user asked for them, since it cannot have
    them.
    """
    variables = dict(environment)
    for name in variables.keys() & _VARIABLES:
        settings = variables.pop(name).removesuffix(_EXACT_PINNED_SIZES)
        if (name, settings) != (_CUDA_VARIABLES[0], _EXPANDABLE):
            variables[name] = _without_expandable_segments(settings) if sleeps else settings
    return variables


@contextlib.contextmanager
def fixed_segments() -> Iterator[None]:
    """Turns expandable segments off within the context, to allocate memory that another process will map.

    Sharing an expandable segment takes a system call that containers forbid.
    """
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
