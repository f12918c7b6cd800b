"""Runs vLLM's CUDA wheel on a CPU. Its scheduler, caches, models and loaders stay its own; only kernels are ours."""

import os


def platform_class():
    import torch

    # Such a CPU would be given other kernels.
    torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return "vllm_on_cpu.platform.Platform"
