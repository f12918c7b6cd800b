"""A plugin that makes SGLang choose its own plain PyTorch backends."""

import functools
import os

import sglang_delta_net
import torch
import witness

DEFAULTS = {
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "lora_backend": "torch_native",
    "disable_overlap_schedule": True,
    "disable_custom_all_reduce": True,
    "max_total_tokens": 8192,
}


def install():
    from sglang.kernels.ops.attention.fla import layernorm_gated
    from sglang.kernels.ops.elementwise import elementwise
    from sglang.srt.distributed import parallel_state
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.mem_cache.pool_host import common
    from sglang.srt.server_args import ServerArgs

    def server_args(**given):
        witness.note(settings=given)
        return ServerArgs(**DEFAULTS | given)

    Engine.server_args_class = staticmethod(server_args)
    layernorm_gated.RMSNorm.forward = sglang_delta_net.gated_norm
    elementwise.fused_gate_sigmoid_mul_add = sglang_delta_net.add_shared_expert
    witness.count_work()
    os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join("0" * 8))  # Only its own kernels would bind.
    # It asks for these without looking at the device.
    make_group = parallel_state.GroupCoordinator.__init__
    parallel_state.GroupCoordinator.__init__ = lambda group, **given: make_group(group, **given | {"use_pynccl": False})
    common._cuda_host_register = lambda *_: None
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("tensor", "zeros", "empty", "ones", "full", "arange"):
        setattr(torch, name, unpinned(getattr(torch, name)))


def unpinned(factory):
    return functools.wraps(factory)(lambda *arguments, pin_memory=False, **keywords: factory(*arguments, **keywords))
