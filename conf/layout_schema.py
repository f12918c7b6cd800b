"""The keys that say where a role runs, and how its model is spread over the ranks there."""

from dataclasses import dataclass

from conf.frozen import Section
from conf.setting import section, setting

STRATEGIES = ("fsdp2", "fsdp", "megatron")
# Each spelling of a floating-point type that verl takes, and PyTorch's name for it.
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"} | {
    name: name for name in ("float32", "bfloat16", "float16")
}
_SUMMABLE = ("fp32", "bf16", "float32", "bfloat16")
ALWAYS_CHUNKED = "No effect: logits always exist a chunk at a time, and the backward pass recomputes them."


@dataclass
class MixedPrecisionConfig(Section):
    param_dtype: str | None = setting(
        None, "The type to compute in. Null: the actor's; for it, fp32 on CPU and else bf16.", choices=tuple(DTYPES)
    )
    reduce_dtype: str = setting("fp32", "The type in which ranks add up gradients.", choices=_SUMMABLE)


@dataclass
class FSDPConfig(Section):
    fsdp_size: int = setting(-1, "Ranks that share one copy of the model. Not positive: all of them.")
    ulysses_sequence_parallel_size: int | None = setting(
        None, "Ranks that split each packed row. Null: the actor's; for it, 1.", at_least=1
    )
    reshard_after_forward: bool = setting(True, "Free a layer's gathered weights after its forward.")
    forward_prefetch: bool = setting(False, "Gather the next layer's weights while this one computes.")
    param_offload: bool = setting(False, "Keep the weights on the host while another role has the device.")
    optimizer_offload: bool = setting(False, "Likewise for AdamW's moments.")
    offload_policy: bool = setting(False, "Keep weights, gradients and moments on the host, and step there.")
    model_dtype: str = setting("fp32", "The type of the weights that train.", choices=_SUMMABLE)
    mixed_precision: MixedPrecisionConfig = section(MixedPrecisionConfig)
    full_determinism: bool = setting(False, "Only kernels that repeat bit for bit, for every role in these processes.")
    use_torch_compile: bool = setting(False, "No effect: nothing in the trainer is compiled.")
    entropy_checkpointing: bool = setting(True, ALWAYS_CHUNKED)
    entropy_from_logits_with_chunking: bool = setting(True, ALWAYS_CHUNKED)


@dataclass
class PoolConfig(Section):
    """A role shares the actor's processes unless it is given nodes."""

    nnodes: int = setting(0, "Nodes of this role's own pool. 0: colocated with the actor.", at_least=0)
    n_gpus_per_node: int | None = setting(None, "Its ranks on each. Null: as `trainer.n_gpus_per_node`.", at_least=1)


@dataclass
class LogProbConfig(PoolConfig):
    """Of the reference pass under `ref`, and of the old-policy pass under `rollout`."""

    log_prob_micro_batch_size_per_gpu: int | None = setting(
        None, "Responses per log-prob pass. Null: as the actor's update.", at_least=1
    )
    log_prob_max_token_len_per_gpu: int | None = setting(None, "Tokens per such pass. Null: likewise.", at_least=1)
    log_prob_use_dynamic_bsz: bool | None = setting(None, "Go by tokens even if a size is set. Null: likewise.")
