"""What lets a CPU run the GPU's paths: the flash operators over the CPU's own kernel, and graphs as lists of calls."""

import contextlib
import ctypes
import functools
import itertools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from workers.device import Device
from workers.models import compiled
from workers.rollout.native.kv_cache import PAGE_SIZE

aten = torch.ops.aten
_FOR_GOOD = contextlib.ExitStack()


def _runs(query_bounds, key_bounds, longest_query, longest_key):
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query_bounds.diff().min() > 0 < key_bounds.diff().min()
    assert query_bounds.diff().max() <= longest_query > 1 and key_bounds.diff().max() <= longest_key
    slices = (itertools.starmap(slice, itertools.pairwise(own.tolist())) for own in (query_bounds, key_bounds))
    return zip(*slices, strict=True)


def _batched(*tensors):
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _joined(parts):
    return torch.cat([part[0].transpose(0, 1) for part in parts])


def _masking(asking, asked, dtype, causal, scale, window_size_left=None, window_size_right=None):
    """The GPU's kernel aligns the last query with the last key, where the CPU's aligns the first ones."""
    assert window_size_right is None
    queries, keys = asking.stop - asking.start, asked.stop - asked.start
    if window_size_left is None and (queries == keys or not causal):
        return {"is_causal": causal, "scale": scale}
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    is_hidden = ((ahead > 0) & causal) | (ahead < -(keys if window_size_left is None else window_size_left))
    return {"is_causal": False, "scale": scale, "attn_mask": torch.where(is_hidden, -torch.inf, 0).to(dtype)}


def _forward(query, key, value, *arguments, **options):
    *bounds, dropout, causal, _ = arguments
    results = [
        aten._scaled_dot_product_flash_attention_for_cpu(
            *_batched(query[asking], key[asked], value[asked]),
            dropout,
            **_masking(asking, asked, query.dtype, causal, **options),
        )
        for asking, asked in _runs(*bounds)
    ]
    outputs, sums = zip(*results, strict=True)
    return _joined(outputs), torch.cat(sums, dim=2)[0], *(torch.empty(0) for _ in range(3))


def _backward(gradient, query, key, value, output, sums, *arguments, **options):
    assert sums.is_contiguous() and sums.dtype == torch.float32  # The GPU's kernel reads it by its address.
    *bounds, dropout, causal, _, _ = arguments
    results = [
        aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_batched(gradient[asking], query[asking], key[asked], value[asked], output[asking]),
            *(sums[None, :, asking], dropout),
            **_masking(asking, asked, query.dtype, causal, **options),
        )
        for asking, asked in _runs(*bounds)
    ]
    return tuple(map(_joined, zip(*results, strict=True)))


def _paged_attention(query, key, value, addresses, layer, slots, tiles, entries, index, scale, window):
    """One row at a time, from the cache's address, as the kernels do. Triton's interpreter would take far longer."""
    output, token_bytes = torch.zeros(query.shape, dtype=query.dtype), 2 * key[0].nbytes

    def stored(slot, count):
        memory = (ctypes.c_byte * (count * token_bytes)).from_address(int(addresses[layer]) + slot * token_bytes)
        return torch.frombuffer(memory, dtype=key.dtype).view(count, 2, *key.shape[1:])

    for row, (_, row_count, first, count, _) in enumerate(tiles[: len(query)].tolist()):
        if row_count:
            stored(int(slots[row]), 1)[0] = torch.stack([key[row], value[row]])
            own = (entry for entry in entries[first : first + count].tolist() if entry[1] in (row, -1))
            seen = ((page, visible + int(index) * (owner == row)) for page, owner, visible in own)
            states = torch.cat([stored(page * PAGE_SIZE, min(size, PAGE_SIZE)) for page, size in seen if size > 0])
            batched = _batched(query[row, None].float(), *states[-window:].float().unbind(1))
            output[row] = aten.scaled_dot_product_attention(*batched, scale=scale, enable_gqa=True)[0, :, 0]
    return output


@contextlib.contextmanager
def flash_on_cpu(forward=_forward, backward=_backward, paged=_paged_attention):
    scoped = torch.library._scoped_library
    with scoped("aten", "IMPL") as library, scoped("lookonce", "IMPL") as own_library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        own_library.impl("paged_attention", paged, "CPU")
        yield


@contextlib.contextmanager
def wide_products_on_cpu():
    """The products of 16-bit tensors that give fp32, which only CUDA has."""

    def addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out):
        assert left.dtype == right.dtype != total.dtype == out.dtype == out_dtype
        return torch.addmm(total, left.to(out_dtype), right.to(out_dtype), beta=beta, alpha=alpha, out=out)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", lambda left, right, out_dtype: left.to(out_dtype) @ right.to(out_dtype), "CPU")
        library.impl("addmm.dtype_out", addmm, "CPU")
        yield


@contextlib.contextmanager
def compiled_on_cpu(compile=None):
    """The modules and functions that a GPU compiles. They run eagerly, unless `compile` is to compile them."""
    with (
        mock.patch.object(Device, "compiles", True),
        mock.patch.object(compiled, "is_on_gpu", lambda tensor: True),
        mock.patch.object(compiled, "_compile", functools.cache(compile or (lambda function, **_: function))),
    ):
        yield


def use_compiled_functions():
    """A setup hook for ranks, which enters `compiled_on_cpu` for good."""
    _FOR_GOOD.enter_context(compiled_on_cpu())


class TensorCores(TorchDispatchMode):
    """Multiplies bf16 matrices as a GPU does, summing in fp32. A CPU without AVX-512 takes a hundred times as long."""

    PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.linear.default, aten.matmul.default)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation in self.PRODUCTS and arguments[0].dtype == torch.bfloat16:
            wide = (None if own is None else own.float() for own in arguments)
            return operation(*wide, **(keywords or {})).bfloat16()
        return operation(*arguments, **(keywords or {}))


class ListRecorder(TorchDispatchMode):
    """As in a CUDA graph, a replay runs no Python of the model's and uses the recorded memory and numbers."""

    WITH_THE_HOST = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "lift_fresh", "masked_select")

    def __init__(self):
        super().__init__()
        self.recordings = self.replays = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert operation.overloadpacket.__name__ not in self.WITH_THE_HOST, operation
        result = operation(*arguments, **(keywords or {}))
        # A parameter can be given other memory, which a graph would not follow.
        arguments = [own.data if isinstance(own, torch.nn.Parameter) else own for own in arguments]
        self.calls.append((operation, arguments, keywords or {}, result))
        return result

    def record(self, work):
        """Unlike a real capture, it also runs the work."""
        self.calls, self.recordings = [], self.recordings + 1
        with self:
            outputs = work()
        return functools.partial(self.replay, self.calls), outputs

    def replay(self, calls):
        self.replays += 1
        for operation, arguments, keywords, result in calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **keywords)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def graphs_on_cpu():
    """The native engine then captures graphs, if flash attention is on. It yields the recorder."""
    recorder = ListRecorder()
    with mock.patch.multiple(Device, can_capture_graphs=lambda *_: True, graph_capturer=lambda _: recorder.record):
        yield recorder


def write_nvidia_smi(folder, answer="NVIDIA H100 80GB HBM3, 580.95.05", status=0):
    """With `folder` on PATH, the machine looks as if it had a GPU."""
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\nexit {status}\n")
    (folder / "nvidia-smi").chmod(0o755)
