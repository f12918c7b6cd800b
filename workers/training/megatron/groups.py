"""Creates Megatron's process groups, which all roles in a process share."""

import torch
from megatron.core import parallel_state, tensor_parallel

from conf.errors import ConfigError
from workers.cluster.rendezvous import COLLECTIVE_TIMEOUT
from workers.rank import RankContext
from workers.specs.model import ModelSpec


def join_groups(spec: ModelSpec, rank: RankContext) -> None:
    """Initialises Megatron's process groups, unless another role has done so.

    The tensor dimension varies fastest over the ranks, then context, then data, and the pipeline stage slowest.
    """
    assert spec.megatron
    if parallel_state.is_initialized():
        return
    sizes = spec.megatron.sizes
    rank.ensure_process_group()
    rank.on_close.callback(parallel_state.destroy_model_parallel)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=sizes.tensor,
        pipeline_model_parallel_size=sizes.pipeline,
        context_parallel_size=sizes.context,
        expert_model_parallel_size=sizes.expert,
        expert_tensor_parallel_size=sizes.expert_tensor,
        distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds() // 60),
        order="tp-cp-ep-dp-pp",
    )
    if spec.device.kind == "cpu" and not _has_cpu_shim():
        raise ConfigError(
            "Megatron puts its tensors on a GPU. Use strategy=fsdp2, or for a test, run under tests/cpu_backends.sh."
        )
    tensor_parallel.model_parallel_cuda_manual_seed(spec.seed)  # Recomputation asks for its generators.


def _has_cpu_shim() -> bool:
    """Returns whether the tests' shim has redirected Megatron's CUDA calls to the CPU."""
    try:
        return str(torch.cuda.current_device()) == "cpu"
    except (AssertionError, RuntimeError):
        return False
