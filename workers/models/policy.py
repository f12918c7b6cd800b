"""The policy model, which computes each response token's log-prob and entropy."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from workers.batch import TokenLogProbs
from workers.device import Device
from workers.models.feature_cache import FeatureCache
from workers.models.loading.builder import ModelBuilder
from workers.models.log_probs import LogProbSettings, chunked_log_probs
from workers.models.packed_model import PackedModel
from workers.models.packing import PackedBatch


@runtime_checkable
class Head(Protocol):
    """Computes a policy's output in place of `chunked_log_probs`, for a pass that needs more of the logits."""

    def apply_head(self, head: Tensor, hidden: Tensor, packed: PackedBatch, settings: LogProbSettings) -> Any:
        """Returns a named tuple that starts as `TokenLogProbs` does. `hidden` is [sampled tokens, hidden]."""


class Policy(PackedModel):
    def __init__(self, builder: ModelBuilder, features: FeatureCache, device: Device, temperature: float) -> None:
        super().__init__(builder, features, device)
        self.log_prob_settings = LogProbSettings(temperature, self.config.logits_chunk_size, device.compiles)

    def forward(self, packed: PackedBatch, apply_head: Callable[..., Any] | None = None) -> TokenLogProbs:
        """Returns log-probs and entropy, each fp32 [responses, longest], or the result of a `Head`'s method."""
        head, hidden = self.model.get_output_embeddings(), self.predicting_states(packed)
        if apply_head:
            return apply_head(head.weight, hidden, packed, self.log_prob_settings)
        per_token = chunked_log_probs(head.weight, hidden, packed.labels, self.log_prob_settings)
        return TokenLogProbs(*map(packed.by_response, per_token))
