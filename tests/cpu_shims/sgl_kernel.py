"""A stub of SGLang's CUDA kernels, so that its modules can be imported. Only those of Qwen3.5 can be called."""

import os
import sys

import sglang_delta_net
import torch

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
torch.cpu._is_amx_tile_supported = lambda: False  # Such a CPU would be given other kernels.


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} has no CPU form here")

    return missing


# Other models' files look these up as they are imported.
for _name in ("fused_input_proj_cpu", "fused_qk_gemma_rmsnorm_cpu"):
    setattr(torch.ops.sgl_kernel, _name, __getattr__(_name))
sys.modules[f"{__name__}.mamba"] = sglang_delta_net
