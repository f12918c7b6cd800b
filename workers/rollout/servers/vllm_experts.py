"""Loads all experts of a vLLM layer at once. vLLM's `load_weights` would make one call for each expert."""

from typing import Any

from torch import Tensor

# For each of Transformers' stacked tensors: vLLM's parameter, and its names for the tensor's equal parts.
_STACKED = {"gate_up_proj": ("w13_weight", ("w1", "w3")), "down_proj": ("w2_weight", ("w2",))}


class ExpertLoader:
    """Hands stacked experts to their parameter's own loader, which takes the rank's part of each."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def load(self, name: str, tensor: Tensor) -> bool:
        """Loads experts, [experts, out, in], and returns True. For any other tensor it returns False.

        It also declines if the rank holds only some of the experts, or holds them in a format of its own.
        """
        path, _, ending = name.rpartition(".")
        if not path.endswith(".experts") or ending not in _STACKED:
            return False
        parameter_name, shard_ids = _STACKED[ending]
        mapper = getattr(self.model, "hf_to_vllm_mapper", None)  # A model that keeps Transformers' names needs none.
        (engine_name,) = mapper.apply_list([name]) if mapper else [name]
        layer = self.model.get_submodule(engine_name.rpartition(".")[0])
        owner = next((module for module in layer.modules() if parameter_name in module._parameters), None)
        if owner is None or owner.moe_config.moe_parallel_config.use_ep or owner.quant_config:
            return False
        parameter = getattr(owner, parameter_name)
        if len(parameter) != len(tensor):
            return False
        for shard_id, part in zip(shard_ids, tensor.chunk(len(shard_ids), dim=1), strict=True):
            parameter.weight_loader(parameter, part, weight_name=parameter_name, shard_id=shard_id, expert_id=0)
        return True
