"""The keys that say where a role runs, and how its model is sharded over the ranks there."""

from dataclasses import dataclass

from conf.frozen import Section
from conf.setting import section, setting

STRATEGIES = ("fsdp2", "fsdp", "megatron")
# Maps each spelling of a floating-point type that verl accepts to PyTorch's name for it.
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"} | {
    name: name for name in ("float32", "bfloat16", "float16")
}
_FP32_OR_BF16 = ("fp32", "bf16", "float32", "bfloat16")
ALWAYS_CHUNKED = "No effect: logits are always computed in chunks, and recomputed in the backward pass."
COMPUTE_DTYPE = (
    "The dtype of the forward and backward passes. Default fp32 on CPU and bf16 elsewhere; "
    "the reference and the critic default to the actor's value."
)
PARAM_OFFLOAD = "Offload the weights to host memory while another role uses the device."
FULL_DETERMINISM = "Use only bitwise deterministic kernels. This applies to every role in the same processes."


@dataclass
class MixedPrecisionConfig(Section):
    param_dtype: str | None = setting(None, COMPUTE_DTYPE, choices=tuple(DTYPES))
    reduce_dtype: str = setting("fp32", "The dtype in which gradients are reduced across ranks.", choices=_FP32_OR_BF16)


@dataclass
class FSDPConfig(Section):
    fsdp_size: int = setting(
        -1, "Number of ranks over which one copy of the model is sharded. 0 or less means all ranks."
    )
    ulysses_sequence_parallel_size: int | None = setting(
        None,
        "Ulysses sequence-parallel size. Default 1; the reference and the critic default to the actor's value.",
        at_least=1,
    )
    reshard_after_forward: bool | None = setting(
        None,
        "Free a layer's gathered weights after each use. If false, they stay until a pass's last micro-batch. "
        "With null, the plan chooses.",
        by_plan=True,
    )
    use_no_sync_for_gradient_accumulation: bool | None = setting(
        None,
        "Add up whole gradients on each rank, in `reduce_dtype`, and reduce them only in an update's last "
        "micro-batch. With null, the plan chooses.",
        by_plan=True,
    )
    forward_prefetch: bool = setting(False, "Gather the next layer's weights while the current layer computes.")
    param_offload: bool = setting(False, PARAM_OFFLOAD)
    optimizer_offload: bool = setting(
        False, "Offload AdamW's moments to host memory while another role uses the device."
    )
    offload_policy: bool = setting(
        False, "Keep weights, gradients and AdamW's moments in host memory, and run the optimizer step there."
    )
    model_dtype: str = setting("fp32", "The dtype in which trainable weights are stored.", choices=_FP32_OR_BF16)
    mixed_precision: MixedPrecisionConfig = section(MixedPrecisionConfig)
    full_determinism: bool = setting(False, FULL_DETERMINISM)
    use_torch_compile: bool = setting(
        True,
        "On a GPU, compile rotations, activations and log-probs, under Megatron too. `full_determinism` turns it off.",
    )
    entropy_checkpointing: bool = setting(True, ALWAYS_CHUNKED)
    entropy_from_logits_with_chunking: bool = setting(True, ALWAYS_CHUNKED)


@dataclass
class PoolConfig(Section):
    """The size of a role's resource pool. Without nodes of its own, a role runs in the actor's processes."""

    nnodes: int = setting(
        0, "Nodes in this role's own resource pool. With 0, the role is colocated with the actor.", at_least=0
    )
    n_gpus_per_node: int | None = setting(
        None, "Ranks per node in this role's own resource pool. Defaults to `trainer.n_gpus_per_node`.", at_least=1
    )


@dataclass
class LogProbConfig(PoolConfig):
    """Micro-batch limits for computing log-probs: the reference's under `ref`, the old policy's under `rollout`."""

    log_prob_micro_batch_size_per_gpu: int | None = setting(
        None,
        "Responses per micro-batch when computing log-probs. Defaults to the actor's `ppo_micro_batch_size_per_gpu`.",
        at_least=1,
    )
    log_prob_max_token_len_per_gpu: int | None = setting(
        None,
        "Tokens per micro-batch when computing log-probs. Defaults to the actor's `ppo_max_token_len_per_gpu`.",
        at_least=1,
        by_plan=True,
    )
    log_prob_use_dynamic_bsz: bool | None = setting(
        None,
        "Size log-prob micro-batches by tokens, even if a number of responses is set. Defaults to the actor's "
        "`use_dynamic_bsz`.",
    )
