"""The critic's model: the policy's body, with one number a token in place of the vocabulary."""

from workers.batch import TokenValues
from workers.models.packed_model import PackedModel
from workers.models.packing import PackedBatch


class ValueModel(PackedModel):
    def forward(self, row: PackedBatch) -> TokenValues:
        return TokenValues(row.by_response(self.model.value_head(self.predicting_states(row))[:, 0].float()))
