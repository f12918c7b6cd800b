"""Tells whether this PyTorch can be traced. It uses none of the product, so a fault there cannot cause a skip."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.support.traced_gpu.gpu import TracedGpu
from tests.support.traced_gpu.runtime import join_fake_ranks


def self_check(gpu: TracedGpu) -> None:
    """Raises unless a sharded layer trains for a step, with the counts that it must have."""
    join_fake_ranks(2)
    mesh, width = init_device_mesh("cuda", (2,)), 64
    layer = nn.Linear(width, width, bias=False)
    fully_shard(layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    with gpu.phase("step"):
        states = layer(torch.ones(1, 1, 8, width, dtype=torch.bfloat16, device="cuda"))
        nn.functional.scaled_dot_product_attention(states, states, states).sum().backward()
        optimizer.step()
        del states
        integers = (torch.tensor([1, 2], device="cuda") * 3).tolist()
    counts, shard_bytes = gpu.phases["step"], 4 * width * width // 2
    found_and_expected = {
        "integers": (integers, [3, 6]),
        "syncs": (counts.syncs.total(), 2),
        "collectives": (counts.collectives, 2),
        "matrix products": (counts.kernels["mm"], 2),
        "shards left": (gpu.memory.allocated // shard_bytes, 4),  # The weight, its gradient and two moments.
    }
    for name, (found, expected) in found_and_expected.items():
        if found != expected:
            raise RuntimeError(f"The count of {name} is {found}, not {expected}.")
