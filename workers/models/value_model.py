"""The critic's model, which is the policy's with a scalar value head in place of the language-model head."""

from workers.batch import TokenValues
from workers.models.packed_model import PackedModel
from workers.models.packing import PackedBatch


class ValueModel(PackedModel):
    def forward(self, packed: PackedBatch) -> TokenValues:
        """Returns the value before each response token, as fp32 [responses, longest]."""
        return TokenValues(packed.by_response(self.model.value_head(self.predicting_states(packed))[:, 0].float()))
