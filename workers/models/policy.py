"""The policy: per-token log-probs and entropy."""

from workers.batch import TokenScores
from workers.device import Device
from workers.models.feature_cache import FeatureCache
from workers.models.group_model import GroupModel
from workers.models.log_probs import chunked_log_probs
from workers.models.packing import PackedRow
from workers.models.source import ModelSource


class Policy(GroupModel):
    def __init__(self, source: ModelSource, features: FeatureCache, device: Device, temperature: float) -> None:
        super().__init__(source, features, device)
        self.temperature = temperature

    def forward(self, row: PackedRow) -> TokenScores:
        head, hidden = self.model.get_output_embeddings(), self.predicting_states(row)
        scores = chunked_log_probs(head, hidden, row.labels, self.temperature, self.config.logits_chunk_size)
        return TokenScores(*map(row.by_response, scores))
