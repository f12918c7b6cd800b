"""One rank's pipeline stage: some decoder layers, with the tower and the embedding if first, and the head if last."""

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
from workers.models.log_probs import LogProbSettings, chunked_log_probs
from workers.models.packing import DecoderInput, PackedBatch
from workers.models.recomputation import enable_recomputation
from workers.models.routing import Routing
from workers.specs.megatron import stage_lengths
from workers.specs.model import ModelSpec
from workers.training.blank_image import with_an_image
from workers.training.megatron import settings
from workers.training.megatron.adapters import add_adapters
from workers.training.megatron.layers import LayerBuilder, PackedBatchInfo, RouterReplay
from workers.training.megatron.mapping import Placement, RankMapping, ShardIndex, Split


class Stage(nn.Module):
    """The model that Megatron's schedule runs on one rank.

    Between layers, hidden states are [local tokens, 1, hidden].
    """

    model_type = ModelType.encoder_or_decoder
    hf_model: nn.Module  # The stage takes modules from it, such as the tower. The rest stays on the meta device.

    def __init__(self, builder: ModelBuilder, spec: ModelSpec, features: FeatureCache, temperature: float) -> None:
        """Builds the modules. The weights are not loaded yet, and the tower's are on the meta device."""
        super().__init__()
        assert spec.megatron
        self.family = family = builder.pretrained.family
        hf_model, decoder = builder.empty_model(), family.decoder
        vars(self)["hf_model"] = hf_model  # An assignment would register all of its weights.
        self.shapes = {name: tuple(weight.shape) for name, weight in named_weights(hf_model).items()}
        self.tensor_ranks = parallel_state.get_tensor_model_parallel_group()
        self.compiles = spec.device.compiles
        self.log_prob_settings = LogProbSettings(
            temperature, spec.config.logits_chunk_size, self.compiles, self.tensor_ranks
        )
        stage, stages = parallel_state.get_pipeline_model_parallel_rank(), spec.megatron.sizes.pipeline
        lengths = stage_lengths(decoder.layers, stages, family.vision.deepstack_features, spec.megatron.overrides)
        routers = family.routers(hf_model)
        normalizes = all(getattr(router, "norm_topk_prob", True) for router in routers.values())
        self.config = settings.transformer_config(spec, family, self.shapes, lengths, normalizes)
        self.pre_process, self.post_process = stage == 0, stage == stages - 1
        self.share_embeddings_and_output_weights = not builder.is_critic and HEAD_WEIGHT not in self.shapes
        self._received: Tensor | None = None

        layer_builder = LayerBuilder(
            self.config, decoder.delta_net, settings.has_transformer_engine(spec), self.compiles
        )
        first = sum(lengths[:stage])
        self.rotary = self.family.rotary(hf_model)
        if self.pre_process:
            self.images = ImageEmbedder(hf_model, builder, features, spec.device)
            self.visual = self.family.tower(hf_model)
            self.embedding = self._vocabulary(decoder.vocab_size)
            self.padding_id = hf_model.get_input_embeddings().padding_idx
            enable_recomputation(hf_model, family, spec.config)
        hf_layers = family.layers(hf_model)[1]
        self.layers = nn.ModuleDict(
            {
                str(index): layer_builder.layer(index - first, hf_layers[index], index in routers)
                for index in range(first, first + lengths[stage])
            }
        )
        if self.post_process:
            self.norm = layer_builder.final_norm()
            if builder.is_critic:
                self.value_head = hf_model.value_head
            else:
                is_same = self.pre_process and self.share_embeddings_and_output_weights
                self.head = self.embedding if is_same else self._vocabulary(decoder.vocab_size)
        self.mapping = RankMapping(
            self.shapes,
            decoder.kv_heads,
            family.decoder_path,
            *_shard_indices(),
            family.has_attention_gate,
            decoder.delta_net,
        )
        if builder.adapters:
            self._add_adapters()
        self.placements = self._locate_weights()
        self._trains = {name: weight.requires_grad for name, weight in named_weights(hf_model).items()}

    def mark_weights(self, trains: bool) -> None:
        """Tells Megatron over which ranks to add up each gradient, and on which to count it in the norm."""
        for name, weight in self.named_parameters():
            placement = self.placements[name]
            weight.requires_grad_(trains and self._trains[placement.blocks[0].name])
            is_whole = placement.split is Split.WHOLE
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
        """Returns the tied embedding, whose gradient Megatron sums over the first and last stages."""
        module = getattr(self, "embedding" if self.pre_process else "head", None)
        return module.weight if module is not None and self.share_embeddings_and_output_weights else None

    def set_input_tensor(self, received: Sequence[Tensor | None]) -> None:
        """Takes the previous stage's output from Megatron's schedule."""
        (self._received,) = received

    def forward(
        self, packed: PackedBatch, local: DecoderInput, routing: Routing | None, uses_every_weight: bool
    ) -> Tensor | TokenLogProbs | TokenValues:
        """Returns hidden states or, on the last stage, log-probs or values.

        `local` and `routing` cover the tokens that this rank has under Megatron's sequence parallelism. With
        `uses_every_weight`, the tower gets a gradient even if this rank has no image.
        """
        hidden, self._received, deepstack_features = self._received, None, []
        if self.pre_process:
            hidden, *deepstack_features = self._embed(packed.inputs, local, uses_every_weight)
        assert hidden is not None
        positions = packed.inputs.positions  # [axes, tokens]
        cos, sin = self.rotary(hidden, positions if len(positions) == 1 else positions[:, None])
        info = PackedBatchInfo(packed.layout, cos.transpose(0, 1), sin.transpose(0, 1), self.compiles)
        for indices, is_recomputed in self._recompute_segments():
            run = functools.partial(self._run_layers, indices, info, routing)
            segment_features = deepstack_features[indices.start : indices.stop]
            if is_recomputed and self.training:
                hidden = tensor_parallel.checkpoint(run, False, hidden, *segment_features)
            else:
                hidden = run(hidden, *segment_features)
        return self._output(self.norm(hidden), packed) if self.post_process else hidden

    def local_inputs(self, inputs: DecoderInput) -> DecoderInput:
        """Returns this rank's shard of the inputs under Megatron's sequence parallelism."""
        length = len(inputs.token_ids) // self.tensor_ranks.size()
        return inputs.shard(self.tensor_ranks.rank() * length, length, self.family)

    def _locate_weights(self) -> dict[str, Placement]:
        hf_names = {weight: name for name, weight in named_weights(self.hf_model).items()}
        return {
            name: self.mapping.unsplit(hf_names[weight]) if weight in hf_names else self.mapping.placement(name)
            for name, weight in self.named_parameters()
        }

    def _add_adapters(self) -> None:
        """Gives Megatron's linear layers their adapters. PEFT has adapted the modules from `hf_model`."""
        for name, placement in self._locate_weights().items():
            if name.endswith(".weight") and placement.split in (Split.ROWS, Split.COLUMNS, Split.HEADS):
                add_adapters(self.get_submodule(name.removesuffix(".weight")), placement, self.hf_model)

    def _embed(self, inputs: DecoderInput, local: DecoderInput, uses_every_weight: bool) -> list[Tensor]:
        """Returns the embeddings and then the DeepStack features, each [local tokens, 1, hidden].

        A rank runs the tower only on the images among its own tokens.
        """
        hidden = self.embedding(inputs.token_ids[None])
        hidden = hidden if self.config.sequence_parallel else hidden.transpose(0, 1)
        if self.padding_id is not None:  # As in PyTorch's embedding, this token's lookup gives no gradient.
            hidden = torch.where((local.token_ids == self.padding_id)[:, None, None], hidden.detach(), hidden)
        deepstack_features = []
        if uses_every_weight:
            local = with_an_image(local, self.images)
        if local.images:
            embeddings, *deepstack = (features[:, None] for features in self.images(local))
            deepstack_features = [
                torch.zeros_like(hidden).index_copy(0, local.image_indices, features) for features in deepstack
            ]
            hidden = hidden.index_copy(0, local.image_indices, embeddings)
        # Every rank must go back through the layers' collectives, even one with nothing to train before them.
        return [hidden if hidden.requires_grad else hidden.detach().requires_grad_(self.training), *deepstack_features]

    def _recompute_segments(self) -> list[tuple[range, bool]]:
        """Splits the stage's layers into ranges, each with whether the backward pass recomputes it."""
        indices = range(min(map(int, self.layers)), max(map(int, self.layers)) + 1)
        if self.config.recompute_granularity != "full":
            return [(indices, False)]
        count = self.config.recompute_num_layers
        if self.config.recompute_method == "block":
            return [(indices[number : number + 1], number < count) for number in range(len(indices))]
        return [(indices[number : number + count], True) for number in range(0, len(indices), count)]

    def _run_layers(
        self,
        indices: range,
        info: PackedBatchInfo,
        routing: Routing | None,
        hidden: Tensor,
        *deepstack_features: Tensor,
    ) -> Tensor:
        for number, index in enumerate(indices):
            layer: Any = self.layers[str(index)]
            if layer.is_moe_layer:
                layer.mlp.router.router_replay = routing and RouterReplay(routing, index)
            hidden, _ = layer(hidden, attention_mask=None, packed_seq_params=info)
            if number < len(deepstack_features):
                hidden = hidden + deepstack_features[number]
        return hidden

    def _output(self, hidden: Tensor, packed: PackedBatch) -> TokenLogProbs | TokenValues:
        """Applies the language-model head or the value head to the states that predict response tokens."""
        is_policy = hasattr(self, "head")
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, is_policy, self.tensor_ranks)
        states = hidden[:, 0].index_select(0, packed.predictors)
        if not is_policy:
            return TokenValues(packed.by_response(self.value_head(states)[:, 0].float()))
        per_token = chunked_log_probs(self.head.weight, states, packed.labels, self.log_prob_settings)
        return TokenLogProbs(*map(packed.by_response, per_token))

    def _vocabulary(self, size: int) -> Any:
        return tensor_parallel.VocabParallelEmbedding(
            size,
            self.config.hidden_size,
            init_method=self.config.init_method,
            reduce_scatter_embeddings=self.config.sequence_parallel,
            config=self.config,
        )


def _shard_indices() -> tuple[ShardIndex, ShardIndex, ShardIndex]:
    """Returns this rank's shard under tensor, expert and expert-tensor parallelism."""
    groups = (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_expert_model_parallel_group(),
        parallel_state.get_expert_tensor_parallel_group(),
    )
    tensor, expert, expert_tensor = (ShardIndex(group.rank(), group.size()) for group in groups)
    return tensor, expert, expert_tensor
