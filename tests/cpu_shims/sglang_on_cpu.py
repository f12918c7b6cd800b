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
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.mem_cache.pool_host import common
    from sglang.srt.server_args import ServerArgs

    def server_args(**given):
        witness.note(settings=given)
        return ServerArgs(**DEFAULTS | given)

    Engine.server_args_class = staticmethod(server_args)
    layernorm_gated.RMSNorm.forward = sglang_delta_net.gated_norm
    elementwise.fused_gate_sigmoid_mul_add = sglang_delta_net.add_shared_expert
    fused_moe_native.moe_forward_native = with_local_experts(fused_moe_native.moe_forward_native)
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


def with_local_experts(forward):
    """Under expert parallelism another rank's experts are numbered -1, which only a GPU's kernels skip."""

    def forward_locally(layer, hidden, chosen, config):
        if len(layer.w13_weight) == layer.num_experts:
            return forward(layer, hidden, chosen, config)
        weights, ids, _ = chosen
        total = torch.zeros_like(hidden)
        for expert, (gate_and_up, down) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
            gate, up = (hidden @ gate_and_up.T).chunk(2, dim=-1)
            total += (torch.nn.functional.silu(gate) * up) @ down.T * (weights * (ids == expert)).sum(1, keepdim=True)
        return total

    return forward_locally


def unpinned(factory):
    return functools.wraps(factory)(lambda *arguments, pin_memory=False, **keywords: factory(*arguments, **keywords))
