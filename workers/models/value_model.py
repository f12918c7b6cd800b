"""The critic's model: the policy's body, with one number a token in place of the vocabulary."""

from workers.batch import TokenValues
from workers.models.group_model import GroupModel
from workers.models.packing import PackedRow


class ValueModel(GroupModel):
    def forward(self, row: PackedRow) -> TokenValues:
        return TokenValues(row.by_response(self.model.value_head(self.predicting_states(row))[:, 0].float()))
