"""Importing this redirects Megatron-Core's CUDA calls to the CPU. Megatron's own code is otherwise unchanged."""

import contextlib
import functools
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import token_dispatcher


class Stream:
    """A CUDA stream or event that does nothing."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return lambda *_: self


def on_cpu(factory):
    @functools.wraps(factory)
    def make(*arguments, **keywords):
        if str(keywords.get("device")).startswith("cuda"):
            keywords["device"] = "cpu"
        return factory(*arguments, **keywords)

    return make


def all_gather(outputs, local, group=None):
    """Gathers tensors of different sizes, which NCCL accepts and gloo does not."""
    outputs[dist.get_rank(group)].copy_(local)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


def reduce_scatter(output, inputs, group=None):
    total = torch.cat(inputs)
    dist.all_reduce(total, group=group)
    output.copy_(total.split(list(map(len, inputs)))[dist.get_rank(group)])


def as_if_on_gpu(split):
    """Makes the offloading optimizer copy the weights to the host, as it does when they are on a GPU."""

    def pin(tensor):
        pinned = tensor.float()
        pinned.is_on_host = True
        return pinned

    def patched(optimizer, fraction):
        optimizer.pin_cpu_grads = False
        is_cuda = property(lambda tensor: not hasattr(tensor, "is_on_host"))
        with mock.patch.multiple(torch.Tensor, is_cuda=is_cuda, pin_memory=pin):
            return split(optimizer, fraction)

    return patched


def install():
    dist.all_gather, dist.reduce_scatter = all_gather, reduce_scatter
    hybrid = HybridDeviceOptimizer
    hybrid._get_sub_optimizer_param_groups = as_if_on_gpu(hybrid._get_sub_optimizer_param_groups)
    cuda, type_of = torch.cuda, torch.Tensor.type
    torch.compiler.set_stance("force_eager")
    cuda.current_device = lambda: torch.device("cpu")
    cuda.synchronize = lambda *_: None
    cuda.Stream = cuda.current_stream = Stream
    cuda.stream = lambda stream: contextlib.nullcontext()
    # Dropout is off and weights are loaded, so nothing draws from it.
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.zeros(1, dtype=torch.uint8)
    random._set_cuda_rng_state = lambda *_, **__: None
    for name in ("zeros", "ones", "tensor"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    # The optimizer tells types apart by their CUDA names.
    torch.Tensor.type = lambda tensor, *to: (
        type_of(tensor, *to) if to else type_of(tensor).replace("torch.", "torch.cuda.")
    )
    token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
        tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
    )


if not torch.cuda.is_available():
    install()
