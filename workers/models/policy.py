"""The policy model, which computes each response token's log-prob and entropy."""

from workers.batch import TokenLogProbs
from workers.device import Device
from workers.models.feature_cache import FeatureCache
from workers.models.loading.builder import ModelBuilder
from workers.models.log_probs import LogProbSettings, chunked_log_probs
from workers.models.packed_model import PackedModel
from workers.models.packing import PackedBatch


class Policy(PackedModel):
    def __init__(self, builder: ModelBuilder, features: FeatureCache, device: Device, temperature: float) -> None:
        super().__init__(builder, features, device)
        self.log_prob_settings = LogProbSettings(temperature, self.config.logits_chunk_size, device.compiles)

    def forward(self, packed: PackedBatch) -> TokenLogProbs:
        """Returns log-probs and entropy, each fp32 [responses, longest]."""
        head, hidden = self.model.get_output_embeddings(), self.predicting_states(packed)
        per_token = chunked_log_probs(head.weight, hidden, packed.labels, self.log_prob_settings)
        return TokenLogProbs(*map(packed.by_response, per_token))
