"""Runs vLLM's CUDA wheel on a CPU. Its scheduler, caches, models and loaders stay its own; only kernels are ours."""

import os


def platform_class():
    import torch

    torch.cpu._is_amx_tile_supported = lambda: False  # Such a CPU would be given other kernels.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return "vllm_on_cpu.platform.Platform"
