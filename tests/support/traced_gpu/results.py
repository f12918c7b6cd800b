"""Works out an operator's result without its kernel: shapes on the meta device, and integers on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from tests.support.traced_gpu.memory import Layout, on_meta, values_of

_NO_HOST_KERNEL = {"histc"}  # For integers. It counts each expert's tokens, which no shape depends on.


def infer_result(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    """The result, with a `Layout` for each new tensor, and for each input in it a slice that starts at its number."""
    args, kwargs = map_nested(on_meta, args), _on(torch.device("meta"), on_meta, kwargs)
    inputs = tensors_in(args, kwargs)

    def describe(output: Tensor) -> Layout | slice:
        for number, own in enumerate(inputs):
            if output is own:
                return slice(number, None)
            if output.untyped_storage() is own.untyped_storage():
                raise NotImplementedError(f"{operator} returns a view that it does not declare. See gpu._ALIASES.")
        return Layout.of(output)

    return map_nested(describe, operator(*args, **kwargs))


def compute_integers(operator: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
    """Integers that come from more than one float, such as sampled tokens and chosen experts, stay zero."""
    outputs = tensors_in([args[0] if result is None else result], {})
    if all(own.is_floating_point() for own in outputs) or name_of(operator) in _NO_HOST_KERNEL:
        return
    reads_only_shapes = name_of(operator).endswith("_like") or name_of(operator).startswith("new_")
    if not reads_only_shapes and any(own.is_floating_point() and own.numel() > 1 for own in tensors_in(args, kwargs)):
        return
    computed = operator(*map_nested(values_of, args), **_on(torch.device("cpu"), values_of, kwargs))
    if not operator._schema.is_mutable:
        for output, values in zip(outputs, tensors_in([computed], {}), strict=True):
            values_of(output).copy_(values)


def _on(device: torch.device, convert: Callable[[Tensor], Tensor], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: device if key == "device" else map_nested(convert, value) for key, value in kwargs.items()}


def name_of(operator: OpOverload) -> str:
    return operator.overloadpacket.__name__


# These walk arguments as PyTorch's pytree functions do, with less overhead for each operator.
def map_nested(function: Callable[[Any], Any], value: Any, leaves: Any = Tensor) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map_nested(function, part, leaves) for part in value)
    return function(value) if isinstance(value, leaves) else value


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value, {})
    return found


def signature_of(value: Any) -> Any:
    """All about an argument that a result's shape and type can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(signature_of, value))
    return type(value), value
