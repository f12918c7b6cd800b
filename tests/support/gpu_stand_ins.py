"""What lets a CPU run the GPU's paths: the flash operators over the CPU's own kernel, and graphs as lists of calls."""

import contextlib
import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def _runs(query_bounds, key_bounds, longest_query, longest_key, is_causal):
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query_bounds.diff().min() > 0 < key_bounds.diff().min()
    assert query_bounds.diff().max() <= longest_query > 1 and key_bounds.diff().max() <= longest_key
    assert not is_causal or query_bounds.equal(key_bounds)  # Else the two kernels would align the mask differently.
    slices = (itertools.starmap(slice, itertools.pairwise(own.tolist())) for own in (query_bounds, key_bounds))
    return zip(*slices, strict=True)


def _batched(*tensors):
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _joined(parts):
    return torch.cat([part[0].transpose(0, 1) for part in parts])


def _forward(query, key, value, query_bounds, key_bounds, longest_query, longest_key, dropout, causal, debug, *, scale):
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    results = [
        kernel(*_batched(query[asking], key[asked], value[asked]), dropout, causal, scale=scale)
        for asking, asked in _runs(query_bounds, key_bounds, longest_query, longest_key, causal)
    ]
    outputs, sums = zip(*results, strict=True)
    return _joined(outputs), torch.cat(sums, dim=2)[0], *(torch.empty(0) for _ in range(3))


def _backward(gradient, query, key, value, output, sums, *arguments, scale):
    assert sums.is_contiguous() and sums.dtype == torch.float32  # The GPU's kernel reads it by its address.
    *bounds, dropout, causal, _, _ = arguments
    results = [
        aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_batched(gradient[asking], query[asking], key[asked], value[asked], output[asking]),
            *(sums[None, :, asking], dropout, causal),
            scale=scale,
        )
        for asking, asked in _runs(*bounds, causal)
    ]
    return tuple(map(_joined, zip(*results, strict=True)))


@contextlib.contextmanager
def flash_on_cpu(forward=_forward, backward=_backward):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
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
        self.calls.append((operation, arguments, keywords or {}, result))
        return result

    def record(self, work):
        self.calls, self.recordings = [], self.recordings + 1
        with self:
            outputs = work()
        return self.replay, outputs

    def replay(self):
        self.replays += 1
        for operation, arguments, keywords, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **keywords)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def write_nvidia_smi(folder, answer="NVIDIA H100 80GB HBM3, 580.95.05", status=0):
    """With `folder` on PATH, the machine looks as if it had a GPU."""
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\nexit {status}\n")
    (folder / "nvidia-smi").chmod(0o755)
