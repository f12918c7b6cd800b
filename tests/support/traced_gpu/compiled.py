"""What `torch.compile` does on the traced GPU: a listed function counts as the kernels that Inductor makes of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.traced_gpu.gpu import TracedGpu
from tests.support.traced_gpu.memory import Layout, on_meta
from tests.support.traced_gpu.results import map_nested, signature_of, tensors_in
from tests.support.traced_gpu.time_model import MEMORY_BOUND, MIN_KERNEL_S, bytes_of, memory_seconds


@dataclass(frozen=True)
class Fusion:
    kernels: int
    passes: float  # The bytes that they move, as a multiple of the function's inputs and outputs.


# By the function's name and its number of tensor arguments. Inductor takes too long to run in each trace, so
# tests/workers/models/test_compiled_kernels.py holds these figures to the code that it generates for an H100.
FUSIONS = {
    ("_rotate", 4): Fusion(2, 1.1),
    ("_rotate", 6): Fusion(2, 1.1),
    ("_rotate_backward", 4): Fusion(2, 1.1),
    ("_rotate_backward", 8): Fusion(6, 2.0),
    ("_swiglu", 2): Fusion(1, 1.0),
    ("_swiglu_backward", 3): Fusion(1, 1.0),
    ("_joined_swiglu", 1): Fusion(1, 1.0),
    ("_joined_swiglu", 2): Fusion(1, 1.0),
    ("_joined_swiglu_backward", 2): Fusion(1, 1.0),
    ("_joined_swiglu_backward", 3): Fusion(2, 1.6),
    ("_sum_rows", 2): Fusion(1, 1.0),
    ("_statistics", 2): Fusion(1, 2.0),
    ("_logits_grad", 5): Fusion(1, 1.0),
    ("_logits_grad", 6): Fusion(1, 1.0),
}


def counted(gpu: TracedGpu, function: Callable[..., Any], **_: Any) -> Callable[..., Any]:
    """Takes the place of `torch.compile`. A function that is not listed runs unfused, and is counted so."""
    layouts: dict[Any, Any] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        inputs = tensors_in(args, kwargs)
        if not (fusion := FUSIONS.get((function.__name__, len(inputs)))):
            return function(*args, **kwargs)
        if (key := signature_of((args, tuple(kwargs.items())))) not in layouts:
            with _disable_current_modes():
                keywords = {name: map_nested(on_meta, value) for name, value in kwargs.items()}
                layouts[key] = map_nested(Layout.of, function(*map_nested(on_meta, args), **keywords))
        result = map_nested(gpu.memory.allocate, layouts[key], Layout)
        seconds = memory_seconds(fusion.passes * moved_once(inputs, result)) + (fusion.kernels - 1) * MIN_KERNEL_S
        gpu.counts.add_kernels(MEMORY_BOUND, f"compiled {function.__name__.lstrip('_')}", seconds, fusion.kernels)
        return result

    return run


def moved_once(inputs: list[Tensor], result: Any) -> int:
    return bytes_of(inputs) + bytes_of(tensors_in([result], {}))
