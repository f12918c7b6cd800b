"""One rank's part of the model: some layers; on the first stage the tower and embedding; on the last the head."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from torch import Tensor, nn

from workers.batch import TokenLogProbs, TokenValues
from workers.models.families.base import HEAD_WEIGHT
from workers.models.feature_cache import FeatureCache
from workers.models.images import ImageEmbedder
from workers.models.loading.builder import ModelBuilder, named_weights
from workers.models.packing import DecoderInput, PackedBatch
from workers.models.routing import Routing
from workers.specs.megatron import stage_lengths
from workers.specs.model import ModelSpec
from workers.training.megatron import settings
from workers.training.megatron.layers import Layers, PackedBatchInfo, RouterReplay
from workers.training.megatron.log_probs import split_log_probs
from workers.training.megatron.mapping import Cut, RankMapping, Share


class Stage(nn.Module):
    """Between layers a rank has [its share of its row's tokens, 1, hidden]."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, builder: ModelBuilder, spec: ModelSpec, features: FeatureCache, temperature: float) -> None:
        """The weights are not filled, and the tower's are on the meta device."""
        super().__init__()
        assert spec.megatron
        self.family = family = builder.pretrained.family
        whole, decoder = builder.empty_model(), family.decoder
        self.temperature = temperature
        self.chunk_size = spec.config.logits_chunk_size
        self.shapes = {name: tuple(weight.shape) for name, weight in named_weights(whole).items()}
        self.tensor_ranks = parallel_state.get_tensor_model_parallel_group()
        stage, stages = parallel_state.get_pipeline_model_parallel_rank(), spec.megatron.sizes.pipeline
        lengths = stage_lengths(decoder.layers, stages, family.vision.deepstack_features, spec.megatron.overrides)
        self.config = settings.transformer_config(spec, decoder, self.shapes, lengths)
        self.pre_process, self.post_process = stage == 0, stage == stages - 1
        self.share_embeddings_and_output_weights = not builder.is_critic and HEAD_WEIGHT not in self.shapes
        self._received: Tensor | None = None

        parts, first = Layers(self.config, settings.has_transformer_engine(spec)), sum(lengths[:stage])
        self.rotary = self.family.rotary(whole)
        if self.pre_process:
            self.images = ImageEmbedder(whole, builder, features, spec.device)
            self.visual = self.family.tower(whole)
            self.embedding = self._vocabulary(decoder.vocab_size)
            if spec.config.enable_gradient_checkpointing:
                whole.gradient_checkpointing_enable({"use_reentrant": False})
        sparse = self.family.routers(whole)
        self.layers = nn.ModuleDict(
            {str(first + number): parts.layer(number, first + number in sparse) for number in range(lengths[stage])}
        )
        if self.post_process:
            self.norm = parts.final_norm()
            if builder.is_critic:
                self.value_head = whole.value_head
            else:
                is_same = self.pre_process and self.share_embeddings_and_output_weights
                self.head = self.embedding if is_same else self._vocabulary(decoder.vocab_size)
        self.mapping = RankMapping(self.shapes, decoder.kv_heads, family.decoder_path, family.tower_path, *_shares())
        self.placements = {name: self.mapping.place(name) for name, _ in self.named_parameters()}
        self._trains = {name: weight.requires_grad for name, weight in named_weights(whole).items()}

    def mark_weights(self, trains: bool) -> None:
        """Tells Megatron over which ranks to add up each gradient, and on which to count it in the norm."""
        for name, weight in self.named_parameters():
            placement = self.placements[name]
            weight.requires_grad_(trains and self._trains[placement.boxes[0].name])
            is_whole = placement.cut is Cut.WHOLE
            vars(weight).update(
                tensor_model_parallel=not is_whole,
                # Each rank sees other tokens or heads, except in the value head.
                sequence_parallel=is_whole and not name.startswith("value_head"),
                # Megatron itself would take experts for dense weights where there is one expert rank.
                allreduce=not placement.is_expert,
            )
        if (tied := self.shared_embedding_or_output_weight()) is not None and self.pre_process != self.post_process:
            vars(tied).update(shared_embedding=True, shared=self.post_process)

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        module = getattr(self, "embedding" if self.pre_process else "head", None)
        return module.weight if module is not None and self.share_embeddings_and_output_weights else None

    def set_input_tensor(self, received: Sequence[Tensor | None]) -> None:
        (self._received,) = received

    def forward(self, row: PackedBatch, routing: Routing | None) -> Tensor | TokenLogProbs | TokenValues:
        """`routing` is of this rank's tokens."""
        hidden, self._received, taps = self._received, None, []
        if self.pre_process:
            hidden, *taps = self._embed(row.inputs)
        assert hidden is not None
        cos, sin = self.rotary(hidden, row.inputs.positions[:, None])
        facts = PackedBatchInfo(row.layout, cos.transpose(0, 1), sin.transpose(0, 1))
        for indices, is_recomputed in self._runs():
            run = functools.partial(self._run_layers, indices, facts, routing)
            own_taps = taps[indices.start : indices.stop]
            if is_recomputed and self.training:
                hidden = tensor_parallel.checkpoint(run, False, hidden, *own_taps)
            else:
                hidden = run(hidden, *own_taps)
        return self._output(self.norm(hidden), row) if self.post_process else hidden

    def own_tokens(self, inputs: DecoderInput) -> DecoderInput:
        length = len(inputs.token_ids) // self.tensor_ranks.size()
        return inputs.shard(self.tensor_ranks.rank() * length, length, self.family)

    def _embed(self, inputs: DecoderInput) -> list[Tensor]:
        """The embeddings, then each DeepStack tap. A rank runs the tower only on the images among its own tokens."""
        own, hidden = self.own_tokens(inputs), self.embedding(inputs.token_ids[None])
        hidden = hidden if self.config.sequence_parallel else hidden.transpose(0, 1)
        taps = []
        if own.images:
            slots = (own.image_mask,)
            embeddings, *deepstack = (tap[:, None] for tap in self.images(own))
            taps = [torch.zeros_like(hidden).index_put(slots, tap) for tap in deepstack]
            hidden = hidden.index_put(slots, embeddings)
        # Every rank must go back through the layers' collectives, even one with nothing to train before them.
        return [hidden if hidden.requires_grad else hidden.detach().requires_grad_(self.training), *taps]

    def _runs(self) -> list[tuple[range, bool]]:
        """The layers that run together, and whether the backward pass computes them again."""
        indices = range(min(map(int, self.layers)), max(map(int, self.layers)) + 1)
        if self.config.recompute_granularity != "full":
            return [(indices, False)]
        count = self.config.recompute_num_layers
        if self.config.recompute_method == "block":
            return [(indices[number : number + 1], number < count) for number in range(len(indices))]
        return [(indices[number : number + count], True) for number in range(0, len(indices), count)]

    def _run_layers(
        self, indices: range, facts: PackedBatchInfo, routing: Routing | None, hidden: Tensor, *taps: Tensor
    ) -> Tensor:
        for number, index in enumerate(indices):
            layer: Any = self.layers[str(index)]
            if layer.is_moe_layer:
                layer.mlp.router.router_replay = routing and RouterReplay(routing, index)
            hidden, _ = layer(hidden, attention_mask=None, packed_seq_params=facts)
            if number < len(taps):
                hidden = hidden + taps[number]
        return hidden

    def _output(self, hidden: Tensor, row: PackedBatch) -> TokenLogProbs | TokenValues:
        is_policy = hasattr(self, "head")
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, is_policy, self.tensor_ranks)
        states = hidden[:, 0].index_select(0, row.predictors)
        if not is_policy:
            return TokenValues(row.by_response(self.value_head(states)[:, 0].float()))
        head, ranks = self.head.weight, self.tensor_ranks
        scores = split_log_probs(head, states, row.labels, self.temperature, self.chunk_size, ranks)
        return TokenLogProbs(*map(row.by_response, scores))

    def _vocabulary(self, size: int) -> Any:
        return tensor_parallel.VocabParallelEmbedding(
            size,
            self.config.hidden_size,
            init_method=self.config.init_method,
            reduce_scatter_embeddings=self.config.sequence_parallel,
            config=self.config,
        )


def _shares() -> list[Share]:
    groups = (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_expert_model_parallel_group(),
        parallel_state.get_expert_tensor_parallel_group(),
    )
    return [Share(group.rank(), group.size()) for group in groups]
