"""What a role's model is made from: a checkpoint, adapters if any, and a choice of what trains."""

import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from conf.schema import ModelConfig
from workers.models.loading.pretrained import PretrainedCheckpoint

if TYPE_CHECKING:
    from workers.models.loading.lora import Adapters

VALUE_HEAD = "value_head"


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under Transformers' names, and adapters under those of a PEFT file. A tied weight comes once."""
    return {_plain(name): weight for name, weight in model.named_parameters()}


def _plain(name: str) -> str:
    return re.sub(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default", "", name)


class ModelBuilder:
    def __init__(
        self, config: ModelConfig, seed: int, is_critic: bool = False, checkpoint: PretrainedCheckpoint | None = None
    ) -> None:
        self.config = config
        self.seed = seed
        self.is_critic = is_critic
        self.key = "critic.model" if is_critic else "actor_rollout_ref.model"
        self.pretrained = checkpoint or PretrainedCheckpoint(config.path, f"{self.key}.path")
        self.adapters: Adapters | None = None
        if config.uses_lora:
            from workers.models.loading import lora  # PEFT takes seconds to import.

            self.adapters = lora.Adapters(config, self.pretrained.family, self.key)

    def empty_model(self) -> Any:
        """Its weights are on the meta device, and require gradients if they train."""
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

    def read(self, name: str, shape: torch.Size, rows: slice = slice(None)) -> Tensor:
        """Some rows of a weight's starting value."""
        if self.adapters and ".lora_" in name:
            return self.adapters.initial(name, shape, self.seed)[rows]
        if name.startswith(VALUE_HEAD):
            # From zero, the first advantages are the rewards rather than noise.
            return torch.zeros(shape)[rows]
        return self.pretrained.weights.read(name, rows)
