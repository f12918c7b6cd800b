"""vLLM's CPU worker, with this package's kernels and a simulated sleep."""

import torch
import torch.distributed as dist

import vllm_on_cpu.delta_net
import vllm_on_cpu.kernels  # noqa: F401  # Before a module can import one by name.

# isort: split
import witness
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder
from vllm.v1.worker.cpu_worker import CPUWorker


def with_image_spans(build):
    """vLLM works out which tokens see each other both ways, but hands that only to a GPU's attention kernels."""

    def build_with_spans(builder, common_prefix_len, common_attn_metadata, *arguments, **keywords):
        metadata = build(builder, common_prefix_len, common_attn_metadata, *arguments, **keywords)
        metadata.scheduler_metadata = common_attn_metadata.mm_req_doc_ranges
        return metadata

    return build_with_spans


def with_local_experts(apply):
    """Renumbers the chosen experts as a GPU's kernels do under expert parallelism. Another rank's become -1."""

    def apply_locally(experts, *, topk_ids, expert_map, **others):
        local_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
        return apply(experts, topk_ids=local_ids, expert_map=None, **others)

    return apply_locally


def all_gatherv(communicator, tensors, dim=0, sizes=None):
    """Joins the ranks' tensors, which differ in length."""
    if isinstance(tensors, list):
        return [all_gatherv(communicator, tensor, dim) for tensor in tensors]
    parts = [None] * communicator.world_size
    dist.all_gather_object(parts, tensors.clone(), communicator.cpu_group)
    return torch.cat(parts, dim)


def reduce_scatterv(communicator, tensor, dim=0, sizes=None):
    """Returns this rank's part of the sum."""
    total = tensor.clone()
    dist.all_reduce(total, group=communicator.cpu_group)
    return total.split(sizes or len(total) // communicator.world_size, dim)[communicator.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
CPUUnquantizedExperts.apply = with_local_experts(CPUUnquantizedExperts.apply)
CPUAttentionMetadataBuilder.build = with_image_spans(CPUAttentionMetadataBuilder.build)
witness.count_work()
RoutedExperts._load_w2 = witness.counting("expert_loads", RoutedExperts._load_w2)
CPUUnquantizedExperts.output_alignment = 1  # Our kernel needs no padding.
# GPU kernels keep experts in layouts of their own, which a weight update must not bypass. So does ours.
unquantized_fused_moe_method.convert_to_unquantized_kernel_format = lambda *_, w13_weight, w2_weight, **__: (
    w13_weight.flip(-1),
    w2_weight.flip(-1),
)


class Worker(CPUWorker):
    def sleep(self, level=1):
        """Fills with NaN the weights that a GPU would drop, so that a test notices any later use of them."""
        witness.note(sleeps=True)
        for weight in self.model_runner.get_model().parameters() if level == 2 else ():
            weight.data.fill_(torch.nan)

    def wake_up(self, tags=None):
        witness.note(sleeps=False)
