"""Builds a role's model from a pretrained model, its LoRA adapters if any, and the choice of what trains."""

import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from conf.model_schema import ModelConfig
from workers.models.loading.pretrained import PretrainedCheckpoint

if TYPE_CHECKING:
    from workers.models.loading.lora import Adapters

VALUE_HEAD = "value_head"


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters by their Transformers names, and adapters by their names in a PEFT file.

    A tied weight appears once.
    """
    return {_without_peft_wrappers(name): weight for name, weight in model.named_parameters()}


def _without_peft_wrappers(name: str) -> str:
    return re.sub(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default", "", name)


class ModelBuilder:
    """Builds a model without weights, and reads each weight's initial value on demand."""

    def __init__(
        self, config: ModelConfig, seed: int, is_critic: bool = False, pretrained: PretrainedCheckpoint | None = None
    ) -> None:
        self.config = config
        self.seed = seed
        self.is_critic = is_critic
        self.key = "critic.model" if is_critic else "actor_rollout_ref.model"
        self.pretrained = pretrained or PretrainedCheckpoint(config.path, f"{self.key}.path", config.family)
        self.adapters: Adapters | None = None
        if config.uses_lora:
            from workers.models.loading import lora  # PEFT takes seconds to import.

            self.adapters = lora.Adapters(config, self.pretrained.family, self.key)

    def empty_model(self) -> Any:
        """Builds the model with its weights on the meta device. Those that train require gradients."""
        model = self.pretrained.empty_model()
        for part, weights in self.pretrained.family.parts(model).items():
            for weight in weights:
                weight.requires_grad_(part not in self.config.freeze)
        if self.adapters:
            self.adapters.add_to(model)
        if self.is_critic:
            model.set_output_embeddings(nn.Identity())
            model.add_module(VALUE_HEAD, nn.Linear(self.pretrained.family.decoder.hidden_size, 1, device="meta"))
        return model

    def read(self, name: str, shape: torch.Size, first_axis: slice = slice(None)) -> Tensor:
        """Returns a slice of a weight's initial value."""
        if self.adapters and ".lora_" in name:
            return self.adapters.initial(name, shape, self.seed)[first_axis]
        if name.startswith(VALUE_HEAD):
            # With a head of zeros, the first advantages are the rewards rather than noise.
            return torch.zeros(shape)[first_axis]
        return self.pretrained.weights.read(name, first_axis)
