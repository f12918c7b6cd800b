"""The keys of a role that trains with Megatron-Core, and those of routing replay."""

from dataclasses import dataclass
from typing import Any

from conf.frozen import Section
from conf.layout_schema import COMPUTE_DTYPE, DTYPES, FULL_DETERMINISM, PARAM_OFFLOAD
from conf.setting import setting

_DEFAULT = "Default 1; the reference and the critic default to the actor's value."


@dataclass
class MegatronConfig(Section):
    tensor_model_parallel_size: int | None = setting(None, f"Tensor-parallel size. {_DEFAULT}", at_least=1)
    pipeline_model_parallel_size: int | None = setting(None, f"Pipeline-parallel size. {_DEFAULT}", at_least=1)
    context_parallel_size: int | None = setting(None, f"Context-parallel size. {_DEFAULT}", at_least=1)
    expert_model_parallel_size: int | None = setting(None, f"Expert-parallel size. {_DEFAULT}", at_least=1)
    expert_tensor_parallel_size: int | None = setting(
        None, f"Tensor-parallel size within each expert. {_DEFAULT}", at_least=1
    )
    dtype: str | None = setting(None, COMPUTE_DTYPE, choices=tuple(DTYPES))
    param_offload: bool = setting(False, PARAM_OFFLOAD)
    grad_offload: bool = setting(False, "Free the gradient buffers between updates.")
    optimizer_offload: bool = setting(
        False, "Offload master weights and optimizer moments to host memory while another role uses the device."
    )
    full_determinism: bool = setting(False, FULL_DETERMINISM)
    override_transformer_config: dict[str, Any] = setting(
        {},
        "Overrides for fields of Megatron's `TransformerConfig`. The reference's and the critic's are applied on top "
        "of the actor's.",
    )
    override_ddp_config: dict[str, Any] = setting(
        {}, "Overrides for fields of Megatron's `DistributedDataParallelConfig`."
    )
    sequence_parallel: bool = setting(True, "No effect: sequence parallelism is always on with tensor parallelism.")
    use_distributed_optimizer: bool = setting(True, "No effect: the optimizer is always distributed.")
    use_mbridge: bool = setting(True, "No effect: Hugging Face folders always load directly.")


@dataclass
class RouterReplayConfig(Section):
    mode: str = setting(
        "disabled",
        "Routing replay for MoE models. The update uses the experts that were chosen when the old log-probs were "
        "computed (`R2`), or those that the engine chose (`R3`).",
        choices=("disabled", "R2", "R3"),
    )
