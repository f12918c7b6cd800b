"""Runs a small function of per-token tensors through `torch.compile` on a GPU, and as it is elsewhere."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workers import fast_paths

Function = Callable[..., Any]  # It returns a tensor, or a tuple of tensors and Nones.

# The limit on the relative error in norm. Rounding in bf16 gives under 0.005.
MAX_MISMATCH = 0.01
_CHECKED_TOKENS = 67  # Not a multiple of any block size.
_MAX_OFFSET = 4096
# Dynamo's own limit of 8 counts all variants of a function together, such as those for a tower and a decoder.
_MAX_VARIANTS = 64


class Compiled:
    """A function whose operators are fused into a few kernels. It has no gradient, and must not change its inputs.

    Each positional argument is a tensor of [tokens, ...] or, after the first, None. Keywords are for the rest:
    constants, weights, and tables whose number of rows may change. The function is compiled and checked once for each
    variant of its arguments, whatever the number of tokens. That call waits for the device, so make it outside a CUDA
    graph.
    """

    def __init__(self, function: Function, plain: Function | None = None) -> None:
        """`plain` runs wherever `function` is not compiled, and may change its inputs. The default is `function`."""
        self.function, self.plain = function, plain or function
        self.name = function.__name__.lstrip("_")

    def __call__(self, *per_token: Any, **others: Any) -> Any:
        # One token would be compiled as a special case.
        if is_on_gpu(per_token[0]) and len(per_token[0]) > 1:
            variant = ", ".join([*map(_describe_rows, per_token), *map(_describe, others.values())])
            if fast_paths.is_usable(f"compiled {self.name}({variant})", lambda: self._check(per_token, others)):
                return self._run(per_token, others)
        with torch.no_grad():
            return self.plain(*per_token, **others)

    def _run(self, per_token: tuple[Any, ...], others: dict[str, Any]) -> Any:
        rest = {name: _as_input(value, _has_rows(value)) for name, value in others.items()}
        with torch.no_grad():  # Only the marked axes are dynamic, so that kernels are generated for the real widths.
            return _compile(self.function, dynamic=False)(*(_as_input(tensor, True) for tensor in per_token), **rest)

    def _check(self, per_token: tuple[Any, ...], others: dict[str, Any]) -> None:
        """Compiles the function, and compares it with the plain one on the first tokens.

        Their floats may be all zero, or may have overflowed, so it compares on random ones too.
        """
        with torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS):
            self._run(per_token, others)  # Kernels are tuned for the first sizes that they see.
            for generator in (None, torch.Generator().manual_seed(0)):
                inputs = tuple(None if tensor is None else _sample(tensor, generator) for tensor in per_token)
                results = self._run(inputs, others), self.plain(*inputs, **others)
                for fast, plain in zip(*(item if type(item) is tuple else (item,) for item in results), strict=True):
                    if plain is not None and math.isfinite(plain.detach().float().norm()):
                        fast_paths.assert_close(fast, plain, MAX_MISMATCH)


@functools.cache
def _compile(function: Function, dynamic: bool) -> Function:
    # Whether Inductor mixes reductions depends on the number of tokens, so it would compile a second time.
    return torch.compile(function, dynamic=dynamic, options={"triton.mix_order_reduction": False})


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cuda"  # `is_cuda` would not do, since MindSpeed makes it true on an NPU.


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 1


def _as_input(value: Any, has_rows: bool) -> Any:
    """Detaches a tensor, since Dynamo would compile again for a parameter or a view, and marks its rows as dynamic."""
    if isinstance(value, Tensor):
        value = value.detach()
        if has_rows:
            torch._dynamo.maybe_mark_dynamic(value, 0)
    return value


def _describe_rows(tensor: Tensor | None) -> str:
    return "None" if tensor is None else f"{tensor.dtype}{['n', *tensor.shape[1:]]} by {tensor.stride()}"


def _describe(value: Any) -> str:
    if _has_rows(value):
        return _describe_rows(value)
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else str(value)


def _sample(tensor: Tensor, generator: torch.Generator | None) -> Tensor:
    """Copies the first tokens, with the same strides. Given a generator, it replaces floats by random ones."""
    first = tensor.detach()[:_CHECKED_TOKENS]
    if generator and first.is_floating_point():
        first = torch.randn(first.shape, generator=generator)
    offset = min(tensor.storage_offset(), _MAX_OFFSET)  # An offset of 0 would be compiled as a special case.
    span = 1 + sum((size - 1) * step for size, step in zip(first.shape, tensor.stride(), strict=True))
    return tensor.new_empty(offset + span).as_strided(first.shape, tensor.stride(), offset).copy_(first)
