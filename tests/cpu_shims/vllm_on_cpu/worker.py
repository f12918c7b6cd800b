"""vLLM's CPU worker, with this package's kernels and a simulated sleep."""

import torch

import vllm_on_cpu.delta_net
import vllm_on_cpu.kernels  # noqa: F401  # Before a module can import one by name.

# isort: split
import witness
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
