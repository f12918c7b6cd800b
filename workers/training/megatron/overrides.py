"""Lists and checks the Megatron settings that users may override, without importing Megatron."""

import logging
from collections.abc import Iterator
from typing import Any

from conf.errors import suggest
from workers.specs.megatron import EMBEDDING, FIRST, LAST, LOSS, MegatronSpec

log = logging.getLogger(__name__)

TRANSFORMER_ENGINE = "transformer_engine"
# Overrides that only choose a faster kernel, and the package that has it.
KERNELS = {
    "moe_permute_fusion": TRANSFORMER_ENGINE,
    "gradient_accumulation_fusion": TRANSFORMER_ENGINE,
    "moe_enable_deepep": "deep_ep",
}
# These have no effect, since LookOnce supplies the core attention.
ATTENTION_OPTIONS = ("attention_backend", "attention_softmax_in_fp32", "apply_rope_fusion")
# These would add to the loss, drop tokens or add noise. Each maps to its values that do nothing.
_OFF_VALUES = {
    "moe_router_load_balancing_type": ("none",),
    **dict.fromkeys(("moe_z_loss_coeff", "moe_input_jitter_eps", "moe_expert_capacity_factor", "fp8"), (None,)),
    **dict.fromkeys(("hidden_dropout", "attention_dropout"), (0,)),
}
# The fields that users may change. Most others would alter the model or the update silently.
OVERRIDABLE = {
    "override_transformer_config": (
        *KERNELS,
        "moe_grouped_gemm",
        *("recompute_granularity", "recompute_method", "recompute_num_layers", "moe_router_dtype"),
        *("moe_token_dispatcher_type", "moe_flex_dispatcher_backend", "moe_deepep_num_sms", "deterministic_mode"),
        *("bias_activation_fusion", "bias_dropout_fusion", "batch_p2p_comm", "batch_p2p_sync"),
    ),
    "override_ddp_config": ("grad_reduce_in_fp32", "overlap_grad_reduce", "bucket_size"),
    "override_optimizer_config": (
        *("optimizer_cpu_offload", "optimizer_offload_fraction", "overlap_cpu_optimizer_d2h_h2d", "adam_eps"),
        *("pin_cpu_grads", "pin_cpu_params", "use_torch_optimizer_for_cpu_offload"),
    ),
}


def override_problems(spec: MegatronSpec, optimizer: dict[str, Any]) -> Iterator[str]:
    """Yields a message for each invalid Megatron override.

    It only warns of a key that cannot be overridden, since the ranks accept it if it repeats the value in use.
    """
    if spec.overrides.get("recompute_granularity") not in (None, "full"):
        yield "layers are recomputed whole. Set override_transformer_config.recompute_granularity to full or null."
    for name, off in _OFF_VALUES.items():
        if name in spec.overrides and spec.overrides[name] not in off:
            yield f"override_transformer_config.{name} would change the update, and is not supported. Remove it."
    if optimizer.get("use_precision_aware_optimizer") and not optimizer.get("optimizer_cpu_offload"):
        yield "use_precision_aware_optimizer works only with optimizer_cpu_offload. Set both, or neither."
    for name in (FIRST, LAST, "recompute_num_layers"):
        if (count := spec.overrides.get(name)) is not None and not (type(count) is int and count > 0):
            yield f"override_transformer_config.{name}={count} is not allowed. Make it a whole number from 1, or null."
    if (method := spec.overrides.get("recompute_method")) not in (None, "uniform", "block"):
        yield f"override_transformer_config.recompute_method={method} is not allowed. Make it uniform or block."
    if (size := spec.config.override_ddp_config.get("bucket_size")) is not None and not (
        type(size) is int and size > 0
    ):
        yield f"override_ddp_config.bucket_size={size} is not allowed. Make it a whole number from 1, or null."
    fraction = optimizer.get("optimizer_offload_fraction", 1)
    if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
        yield f"optimizer_offload_fraction={fraction} is not allowed. Make it a number from 0 to 1."
    handled_elsewhere = (
        FIRST,
        LAST,
        EMBEDDING,
        LOSS,
        *ATTENTION_OPTIONS,
        *_OFF_VALUES,
        "use_precision_aware_optimizer",
    )
    for key, overrides in zip(OVERRIDABLE, (spec.overrides, spec.config.override_ddp_config, optimizer), strict=True):
        for name in sorted(overrides.keys() - {*OVERRIDABLE[key], *handled_elsewhere}):
            log.warning(
                "%s.%s may only repeat the value that it has anyway, which the ranks check as they start.%s",
                *(key, name, suggest(name, (*OVERRIDABLE[key], *handled_elsewhere))),
            )
