"""The keys of a role that trains with Megatron-Core, and those of routing replay."""

from dataclasses import dataclass
from typing import Any

from conf.frozen import Section
from conf.layout_schema import DTYPES
from conf.setting import setting

_OR_ACTORS = "Null: the actor's; for it, 1."


@dataclass
class MegatronConfig(Section):
    tensor_model_parallel_size: int | None = setting(None, f"Ranks that split each layer. {_OR_ACTORS}", at_least=1)
    pipeline_model_parallel_size: int | None = setting(None, f"Stages of layers. {_OR_ACTORS}", at_least=1)
    context_parallel_size: int | None = setting(None, f"Ranks that split each packed row. {_OR_ACTORS}", at_least=1)
    expert_model_parallel_size: int | None = setting(None, f"Ranks that divide the experts. {_OR_ACTORS}", at_least=1)
    expert_tensor_parallel_size: int | None = setting(None, f"Ranks that split each expert. {_OR_ACTORS}", at_least=1)
    dtype: str | None = setting(
        None, "The type to compute in. Null: the actor's; for it, fp32 on CPU and else bf16.", choices=tuple(DTYPES)
    )
    param_offload: bool = setting(False, "Keep the weights on the host while another role has the device.")
    grad_offload: bool = setting(False, "Free the gradient buffers between updates.")
    optimizer_offload: bool = setting(False, "Keep master weights and moments on the host meanwhile.")
    full_determinism: bool = setting(False, "Only kernels that repeat bit for bit, for every role in these processes.")
    override_transformer_config: dict[str, Any] = setting({}, "Fields of `TransformerConfig`, on top of the actor's.")
    override_ddp_config: dict[str, Any] = setting({}, "Fields of `DistributedDataParallelConfig`.")
    sequence_parallel: bool = setting(True, "No effect: it is on wherever layers are split.")
    use_distributed_optimizer: bool = setting(True, "No effect: the optimizer is always distributed.")
    use_mbridge: bool = setting(True, "No effect: Hugging Face folders always load directly.")


@dataclass
class RouterReplayConfig(Section):
    mode: str = setting(
        "disabled",
        "An MoE's update uses the experts that the old pass chose (`R2`), or that the engine chose (`R3`).",
        choices=("disabled", "R2", "R3"),
    )
