"""Asks Megatron-Core itself whether it can lay a model out, on a fake process group. Run it in a process of its own."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.transformer import TransformerConfig, build_module
from torch.testing._internal.distributed.fake_pg import FakeStore


def build(model, tp, pp, cp, ep, etp):
    """Its groups, its config, and one of its stock layers."""
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "context_parallel_size": cp}
    sizes |= {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": etp}
    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    figures = {"hidden_size": model["hidden"], "num_attention_heads": model["heads"], "kv_channels": 128}
    figures |= {"num_query_groups": model["kv_heads"], "ffn_hidden_size": model["width"], "add_bias_linear": False}
    if model["experts"]:
        figures |= {"num_moe_experts": model["experts"], "moe_ffn_hidden_size": model["width"]}
    config = TransformerConfig(
        **sizes,
        **figures,
        num_layers=pp,
        pipeline_dtype=torch.float32,
        perform_initialization=False,
        use_cpu_initialization=True,
    )
    config.context_parallel_size = 1  # Its local attention takes none; that needs Transformer Engine's.
    with torch.device("meta"):
        VocabParallelEmbedding(model["vocabulary"], model["hidden"], init_method=None, config=config)
        build_module(get_gpt_layer_local_spec(num_experts=model["experts"] or None), config=config)


def objection(model, ranks, sizes):
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        return build(model, **sizes)
    except (AssertionError, RuntimeError, ValueError) as error:
        return repr(error)
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def objections(cases):
    return [objection(*case) for case in cases]
