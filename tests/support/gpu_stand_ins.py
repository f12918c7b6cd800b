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
