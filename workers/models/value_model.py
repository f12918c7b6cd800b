"""The critic's model: the policy's body, with one number a token in place of the vocabulary."""

from typing import Any

from torch import nn

from conf.schema import ModelConfig
from workers.batch import TokenValues
from workers.models.feature_cache import FeatureCache
from workers.models.group_model import GroupModel
from workers.models.packing import PackedRow


class ValueModel(GroupModel):
    def __init__(self, model: Any, config: ModelConfig, features: FeatureCache) -> None:
        model.set_output_embeddings(nn.Identity())
        super().__init__(model, config, features)
        self.value_head = nn.Linear(model.config.text_config.hidden_size, 1, device=self.device)
        # From zero, the first advantages are the rewards rather than noise, and no seed is involved.
        for weight in self.value_head.parameters():
            nn.init.zeros_(weight)

    def forward(self, row: PackedRow) -> TokenValues:
        return TokenValues(row.by_response(self.value_head(self.predicting_states(row))[:, 0].float()))
