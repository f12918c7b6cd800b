"""Builds Megatron's config objects from the model's dimensions and the user's overrides."""

import dataclasses
import importlib.util
import logging
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from conf.actor_schema import OptimConfig
from conf.errors import ConfigError, suggest
from workers.models.families import Family
from workers.specs.megatron import EMBEDDING, FIRST, LAST, LOSS
from workers.specs.model import ModelSpec
from workers.training.megatron.overrides import ATTENTION_OPTIONS, KERNELS, OVERRIDABLE, TRANSFORMER_ENGINE

log = logging.getLogger(__name__)


def has_transformer_engine(spec: ModelSpec) -> bool:
    return spec.device.kind == "cuda" and bool(importlib.util.find_spec(TRANSFORMER_ENGINE))


def transformer_config(
    spec: ModelSpec,
    family: Family,
    shapes: Mapping[str, tuple[int, ...]],
    stage_lengths: list[int],
    normalizes_top_k: bool,
) -> Any:
    """Builds Megatron's `TransformerConfig`.

    `shapes` has the Hugging Face model's tensors. With `normalizes_top_k`, the weights of a token's experts sum to 1.
    """
    assert spec.megatron
    sizes, dtype = spec.megatron.sizes, spec.device.compute_dtype
    decoder, experts = family.decoder, family.decoder.experts
    fixed = {
        "num_layers": decoder.layers,
        "hidden_size": decoder.hidden_size,
        "ffn_hidden_size": decoder.intermediate_size,
        "num_attention_heads": decoder.heads,
        "num_query_groups": decoder.kv_heads,
        "kv_channels": decoder.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": decoder.norm_eps,
        "layernorm_zero_centered_gamma": family.has_zero_centered_norms,
        "attention_output_gate": family.has_attention_gate,
        "qk_layernorm": decoder.has_qk_norm,
        "add_qkv_bias": any(name.endswith("q_proj.bias") for name in shapes),
        "add_bias_linear": False,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "num_moe_experts": experts.count if experts else None,
        "tensor_model_parallel_size": sizes.tensor,
        "sequence_parallel": sizes.tensor > 1,
        "pipeline_model_parallel_size": sizes.pipeline,
        "pipeline_model_parallel_layout": f"E{'|'.join('t' * length for length in stage_lengths)}L",
        "context_parallel_size": sizes.context,
        "expert_model_parallel_size": sizes.expert,
        "expert_tensor_parallel_size": sizes.expert_tensor,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "variable_seq_lengths": True,
        "calculate_per_token_loss": True,  # Megatron then divides by nothing; the objective has done so.
        "perform_initialization": False,
        "use_cpu_initialization": spec.device.kind == "cpu",
    }
    defaults: dict[str, Any] = {"moe_token_dispatcher_type": "alltoall"}
    if experts:
        fixed |= {"moe_router_topk": experts.per_token, "moe_ffn_hidden_size": experts.intermediate_size}
        fixed |= {"moe_shared_expert_intermediate_size": experts.shared_size or None}
        fixed |= {"moe_router_pre_softmax": not normalizes_top_k}
        fixed |= {"moe_router_load_balancing_type": "none"}  # The loss is the objective's alone.
        defaults |= {"moe_router_dtype": "fp32", "moe_grouped_gemm": True}
    layers = stage_lengths[parallel_state.get_pipeline_model_parallel_rank()]
    if recomputed := spec.config.recomputed(layers, decoder.layers):
        method, count = (
            ("uniform", 1) if recomputed == layers or spec.overrides_recomputation else ("block", recomputed)
        )
        defaults |= {"recompute_granularity": "full", "recompute_method": method, "recompute_num_layers": count}
    user_values = _effective_overrides(spec)
    if user_values.get("recompute_granularity", "full") is None:
        defaults |= dict.fromkeys(("recompute_method", "recompute_num_layers"))
    return _build(TransformerConfig, "override_transformer_config", fixed, defaults, user_values)


def ddp_config(spec: ModelSpec) -> Any:
    assert spec.megatron
    fixed, defaults = {"use_distributed_optimizer": True}, {"grad_reduce_in_fp32": True, "overlap_grad_reduce": True}
    user_values = spec.megatron.config.override_ddp_config
    return _build(DistributedDataParallelConfig, "override_ddp_config", fixed, defaults, user_values)


def optimizer_config(spec: ModelSpec, optim: OptimConfig) -> Any:
    user_values = dict(optim.override_optimizer_config)
    keeps_no_masters = user_values.pop("use_precision_aware_optimizer", False)
    fixed = {"optimizer": "adam", "lr": optim.lr, "weight_decay": optim.weight_decay, "clip_grad": optim.clip_grad}
    fixed |= {"adam_beta1": optim.betas[0], "adam_beta2": optim.betas[1], "use_distributed_optimizer": True}
    fixed |= {"params_dtype": spec.device.compute_dtype}
    config = _build(
        OptimizerConfig, "override_optimizer_config", fixed, {"optimizer_offload_fraction": 1.0}, user_values
    )
    # It is set afterwards, since the config's check of it fails without Transformer Engine. In fp32 it saves nothing.
    if keeps_no_masters and spec.device.compute_dtype != torch.float32:
        config.use_precision_aware_optimizer = config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True
    return config


def _effective_overrides(spec: ModelSpec) -> dict[str, Any]:
    """Returns the overrides without those that `stage_lengths` has applied, or that have no effect here."""
    assert spec.megatron
    user_values = {
        name: value for name, value in spec.megatron.overrides.items() if name not in (FIRST, LAST, EMBEDDING, LOSS)
    }
    ignored = {name: "attention is LookOnce's own" for name in ATTENTION_OPTIONS if name in user_values}
    wanted = {name: package for name, package in KERNELS.items() if user_values.get(name)}
    if user_values.get("moe_token_dispatcher_type") == "flex":
        wanted["moe_token_dispatcher_type"] = "deep_ep"
    for name, package in wanted.items():
        if spec.device.kind != "cuda" or not importlib.util.find_spec(package):
            ignored[name] = f"it needs {package} on a GPU"
        elif package == "deep_ep" and spec.megatron.sizes.expert * spec.megatron.sizes.expert_tensor == 1:
            ignored[name] = "one rank has all experts"
    if ignored and dist.get_rank() == 0:
        log.warning(
            "These overrides have no effect: %s.", "; ".join(f"{name}, as {why}" for name, why in ignored.items())
        )
    return {name: value for name, value in user_values.items() if name not in ignored}


def _build(
    config_class: Any, key: str, fixed: dict[str, Any], defaults: dict[str, Any], user_values: dict[str, Any]
) -> Any:
    """Constructs a Megatron config, and raises ConfigError if the user's values are unknown, fixed or rejected."""
    known = {member.name: member.default for member in dataclasses.fields(config_class)} | fixed
    for name, value in user_values.items():
        if name not in known:
            raise ConfigError(
                f"{key}.{name} is no field of {config_class.__name__}.{suggest(name, known)} Correct or remove it."
            )
        if name not in OVERRIDABLE[key] and value != known[name]:
            raise ConfigError(
                f"{key}.{name} must stay {known[name]}. Remove it; these may change: {', '.join(OVERRIDABLE[key])}."
            )
    try:
        return config_class(**defaults | user_values | fixed)
    except (AssertionError, ValueError, TypeError) as error:
        raise ConfigError(
            f"Megatron refuses its {config_class.__name__}: {error} Change the layout or {key}."
        ) from None
