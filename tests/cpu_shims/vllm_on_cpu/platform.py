"""A vLLM platform plugin for the CPU, which uses the worker and the kernels of this package."""

import os

import witness
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

CACHE_BYTES = 2**28


def plain_fields(section):
    return [(name, value) for name, value in vars(section).items() if isinstance(value, int | float | str | list)]


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86 it insists on triton-cpu.

    @classmethod
    def import_kernels(cls):
        """Imports nothing, since the wheel's kernels are for CUDA."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode  # It imports this module.

        sections = (getattr(vllm_config, f"{name}_config") for name in ("model", "cache", "scheduler", "compilation"))
        witness.note(settings={name: value for section in sections for name, value in plain_fields(section)})
        vllm_config.parallel_config.worker_cls = "vllm_on_cpu.worker.Worker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.cache_config.kv_cache_memory_bytes = vllm_config.cache_config.kv_cache_memory_bytes or CACHE_BYTES
        super().check_and_update_config(vllm_config)
        # It spawns for the sake of its own kernels' threads. A server's forked engine need not import everything again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
