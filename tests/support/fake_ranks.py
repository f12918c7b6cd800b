"""Builds Megatron's stages on PyTorch's fake process group and the meta device. Run it in a process of its own."""

import functools
import math

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.testing._internal.distributed.fake_pg import FakeStore

from workers.training.megatron.stage import Stage
from workers.training.megatron.weights import Weights


def describe(spec, source, rank, ranks):
    """The rank's layers, its number of parameters, and the boxes of Hugging Face tensors that it speaks for."""
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    sizes = spec.megatron.sizes
    parallel_state.initialize_model_parallel(
        sizes.tensor,
        sizes.pipeline,
        context_parallel_size=sizes.context,
        expert_model_parallel_size=sizes.expert,
        expert_tensor_parallel_size=sizes.expert_tensor,
        create_gloo_process_groups=False,
    )
    with torch.device("meta"):
        stage = Stage(source, spec, features=None, temperature=1.0)
    for name, weight in stage.named_parameters():
        assert weight.is_meta and weight.numel() == sum(
            math.prod(box.sizes) for box in stage.placements[name].blocks
        ), name
    boxes = Weights(stage, spec.device).owned_blocks
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    return len(stage.layers), sum(weight.numel() for weight in stage.parameters()), boxes


def describe_all(spec, ranks):
    source = spec.builder()
    source.empty_model = functools.cache(source.empty_model)  # Most of the time would go there.
    return [describe(spec, source, rank, ranks) for rank in range(ranks)]
