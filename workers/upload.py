"""Copies tensors from the host to a device. On a GPU, that takes one transfer for all and does not stall the host."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

_ALIGNMENT = 64  # In bytes. Vectorized kernels need 16.


def upload(value: T, device: str) -> T:
    """Returns `value` with its tensors on the device. They may be nested in dataclasses, tuples, lists and dicts."""
    if device == "cpu":
        return value
    if device != "cuda":
        return _map_tensors(lambda tensor: tensor.to(device), value)
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    _map_tensors(collect, value)
    copies = iter(_upload_together(tensors, device))
    return _map_tensors(lambda _: next(copies), value)


def upload_concatenated(parts: Sequence[np.ndarray], device: str) -> Tensor:
    """Returns the arrays concatenated on the device, with a single copy on the host."""
    shape, dtype = (sum(map(len, parts)), *parts[0].shape[1:]), getattr(torch, parts[0].dtype.name)
    staged = torch.empty(shape, dtype=dtype, pin_memory=device == "cuda")
    np.concatenate(parts, out=staged.numpy())
    return staged.to(device, non_blocking=device == "cuda")


def _upload_together(tensors: list[Tensor], device: str) -> list[Tensor]:
    """Uploads the tensors as one pinned buffer, which PyTorch does not reuse before the transfer has ended."""
    sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
    *starts, total = itertools.accumulate(sizes, initial=0)

    def views(buffer: Tensor) -> list[Tensor]:
        return [
            buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=True)
        ]

    staged = torch.empty(total, dtype=torch.uint8, pin_memory=True)
    for view, tensor in zip(views(staged), tensors, strict=True):
        view.copy_(tensor)
    return views(staged.to(device, non_blocking=True))


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(_map_tensors(function, item) for item in value)
    if isinstance(value, dict):
        return {name: _map_tensors(function, item) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **_map_tensors(function, fields))
    return value
