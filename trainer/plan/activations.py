"""Estimates a micro-batch's activation memory on a rank, from the tensors that autograd saves. Sizes are in bytes."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from trainer.plan.delta_net_memory import chunked_inference_bytes, delta_net_bytes, has_delta_kernels
from trainer.plan.models import ModelSize
from workers.models.attention.packed import QUERY_BLOCK
from workers.specs.model import ModelSpec
from workers.training.micro_batches import MicroBatchLimit

# How many fp32 tensors of [chunk, vocabulary] exist at once. Under Megatron, autograd makes them and reuses none.
_LOGIT_COPIES, _SPLIT_LOGIT_COPIES = 2, 5


@dataclass(frozen=True)
class Lengths:
    """The lengths of the longest prompt and the longest response, in tokens."""

    prompt: int
    response: int
    may_end_early: bool = False  # If not, the estimate is for responses that all reach their limit.
    tail_images: int = 0  # The most image tokens in a response.

    def splits(self) -> list["Lengths"]:
        """Takes `prompt` for the length of a whole conversation, and divides it: at its ends, and in the middle."""
        whole = max(2, self.prompt)
        return [replace(self, prompt=own, response=whole - own) for own in (1, whole // 2, whole - 1)]


@dataclass(frozen=True)
class PackedShape:
    """The shape of a micro-batch: a number of prompts, each with a number of responses."""

    prompts: float
    responses: int
    lengths: Lengths

    @classmethod
    def largest(cls, spec: ModelSpec, limit: MicroBatchLimit, lengths: Lengths, groups: int, n: int) -> "PackedShape":
        """Returns the largest micro-batch of a rank that gets `groups` groups of `n` responses."""
        budget = limit.tokens * spec.sequence_size
        fitting = limit.responses or (budget - lengths.prompt) // lengths.response
        responses = max(1, min(fitting, n)) if spec.config.share_prefix else 1
        group_tokens = lengths.prompt + responses * lengths.response
        prompts = limit.responses // responses if limit.responses else budget / group_tokens
        return cls(max(1, min(prompts, groups * n / responses)), responses, lengths)

    @classmethod
    def extremes(
        cls, spec: ModelSpec, limit: MicroBatchLimit, lengths: Lengths, groups: int, n: int
    ) -> list["PackedShape"]:
        """Returns `largest` and, if responses may end early, the full micro-batch that has the most prompts.

        That one has the most pictures too, so it takes the most memory in the tower.
        """
        choices = [lengths]
        if lengths.may_end_early and not limit.responses:
            copies = 1 if spec.config.share_prefix else n
            response = (limit.tokens * spec.sequence_size // groups - copies * lengths.prompt) // n
            choices.append(replace(lengths, response=max(1, min(response, lengths.response))))
        return [cls.largest(spec, limit, choice, groups, n) for choice in choices]

    @property
    def tokens(self) -> float:
        return self.prompts * (self.lengths.prompt + self.responses * self.lengths.response)


@dataclass(frozen=True)
class Activations:
    """The activation memory at each point where a pass may peak, in the order in which a backward pass meets them."""

    at_head: float
    after_head: float
    in_last_layer: float
    in_first_layer: float
    in_tower: float

    @property
    def peak(self) -> float:
        return max(vars(self).values())


@dataclass(frozen=True)
class _LayerBytes:
    """The activation memory of one decoder layer or tower block, for one micro-batch."""

    inputs: float
    saved: float  # What autograd saves for the backward pass, including the inputs.
    temporary: float  # The widest tensors that exist besides, such as their gradients.
    in_inference: float | None = None  # The peak without gradients. By default, `temporary` and half of `saved`.

    def stack(self, count: int, trains: bool, recomputed: int, per_segment: int = 1) -> tuple[float, float]:
        """Returns the memory of `count` such layers: what is kept until the backward pass, and the peak on top of that.

        `recomputed` of the layers use activation checkpointing, in segments of `per_segment` layers.
        """
        if not trains:
            return 0, self.in_inference or self.saved / 2 + self.temporary
        kept = recomputed / per_segment * self.inputs + (count - recomputed) * self.saved
        return kept, self.saved * min(per_segment, recomputed) + self.temporary


def activations(
    model: ModelSize, spec: ModelSpec, packed: PackedShape, trains: bool, layers: int, stage: int = 0
) -> Activations:
    """Estimates the activations on a pipeline stage with `layers` layers.

    Before its first backward pass, a stage has one micro-batch in flight for itself and one for each later stage.
    """
    tensor, in_flight = spec.megatron.sizes.tensor if spec.megatron else 1, spec.stages - stage
    kinds, kept, in_layer = _decoder_layers(model, spec, packed), 0.0, 0.0
    for fraction, layer in kinds:
        kept_by_kind, in_kind = layer.stack(layers, trains, *_recomputed(spec, model, layers))
        kept, in_layer = kept + fraction * kept_by_kind, max(in_layer, in_kind)
    kept += 3 * kinds[0][1].inputs  # The embeddings, and the last norm's input and output.
    tower_kept, in_tower = _tower_bytes(model, spec, packed, trains and model.tower_trains) if stage == 0 else (0, 0)
    logits = 0.0
    if in_flight == 1 and not model.is_critic:
        chunk = min(spec.config.logits_chunk_size, packed.prompts * packed.responses * packed.lengths.response)
        logits = (
            (_SPLIT_LOGIT_COPIES if spec.megatron else _LOGIT_COPIES) * chunk * model.decoder.vocab_size * 4 / tensor
        )
    whole = (kept + tower_kept) * (in_flight if trains else 1)
    return Activations(
        at_head=whole + logits,
        after_head=whole,
        in_last_layer=whole + in_layer,
        in_first_layer=whole - kept + in_layer,
        in_tower=whole - kept + in_tower,
    )


def _recomputed(spec: ModelSpec, model: ModelSize, layers: int) -> tuple[int, int]:
    """Returns how many of the decoder's layers are recomputed, and how many of them at once."""
    overrides, by_config = (
        spec.megatron.overrides if spec.megatron else {},
        spec.config.recomputed(layers, model.layers),
    )
    if not spec.overrides_recomputation:
        return by_config, 1
    if not overrides.get("recompute_granularity", by_config):
        return 0, 1
    count = overrides.get("recompute_num_layers") or 1
    return (min(count, layers), 1) if overrides.get("recompute_method") == "block" else (layers, count)


def _allows_kernels(spec: ModelSpec) -> bool:
    return spec.device.kind == "cuda" and spec.device.compute_dtype.itemsize == 2 and spec.config.allows_flash


def _uses_flash(spec: ModelSpec) -> bool:
    """Returns whether the estimate assumes flash attention.

    Megatron's layers cannot be traced without a GPU, so they get SDPA's larger figures.
    """
    return _allows_kernels(spec) and not spec.megatron


def _is_compiled(model: ModelSize, spec: ModelSpec) -> bool:
    """Returns whether the estimate assumes compiled layers, whose SwiGLU does not keep its activation's output."""
    return spec.device.compiles and model.family.fuses_layers and not spec.megatron


def _decoder_layers(model: ModelSize, spec: ModelSpec, packed: PackedShape) -> list[tuple[float, _LayerBytes]]:
    """Returns the memory of each kind of decoder layer, with the fraction of the layers that are of that kind."""
    decoder, size = model.decoder, spec.device.compute_dtype.itemsize
    per_token = (model.norms_per_layer * _norm_bytes(model, spec) + 2 * size) * decoder.hidden_size
    if experts := decoder.experts:
        # Each of a token's experts gets a copy of it, and gives a result that is weighted and put back in order.
        per_token += size * experts.per_token * (4 * experts.intermediate_size + 2 * decoder.hidden_size)
        if experts.shared_size:  # Its gate keeps its result.
            per_token += size * (4 * experts.shared_size + decoder.hidden_size)
        temporary = size * experts.per_token * 2 * decoder.hidden_size
    else:
        per_token += size * (3 if _is_compiled(model, spec) else 4) * decoder.intermediate_size
        temporary = size * 2 * decoder.intermediate_size

    def layer(mixer_saved: float, mixer_temporary: float = 0) -> _LayerBytes:
        tokens, ranks = packed.tokens, spec.ranks_per_micro_batch
        saved, widest = tokens * per_token + mixer_saved, max(tokens * temporary, mixer_temporary)
        return _LayerBytes(tokens * size * decoder.hidden_size / ranks, saved / ranks, widest / ranks)

    windows = Counter(map(decoder.windows.get, decoder.attention_layers))
    kinds = [(count, layer(_attention_bytes(model, spec, packed, window))) for window, count in windows.items()]
    if net := decoder.delta_net:
        uses_kernels = _allows_kernels(spec) and has_delta_kernels()
        sequences = packed.prompts * (1 + packed.responses)
        kind = layer(*delta_net_bytes(net, size, uses_kernels, packed.tokens, sequences))
        if not uses_kernels:  # The attention layers have the same MLP, so they cover a peak in there.
            peak = chunked_inference_bytes(net, size, packed.tokens, sequences) / spec.ranks_per_micro_batch
            kind = replace(kind, in_inference=peak)
        kinds.append((len(net.layers), kind))
    return [(count / decoder.layers, kind) for count, kind in kinds]


def _norm_bytes(model: ModelSize, spec: ModelSpec) -> int:
    """Returns what a norm of the decoder keeps for each element.

    The fused norm keeps its input. Transformers' keeps that in fp32, and its output before the weight, which is in fp32
    too where the norm multiplies by 1 + weight.
    """
    size = spec.device.compute_dtype.itemsize
    if model.family.fuses_norms and (_uses_flash(spec) or _is_compiled(model, spec)):
        return size
    return 4 + (4 if model.family.has_zero_centered_norms else size)


def _attention_bytes(model: ModelSize, spec: ModelSpec, packed: PackedShape, window: int | None) -> float:
    """Returns what one layer's attention saves on all ranks of a micro-batch."""
    decoder, size = model.decoder, spec.device.compute_dtype.itemsize
    queries, keys = decoder.heads * decoder.head_dim, decoder.kv_heads * decoder.head_dim
    prompt, response = packed.lengths.prompt, packed.lengths.response
    around = _norm_bytes(model, spec) * (queries + keys) * decoder.has_qk_norm
    around += size * 2 * queries * model.family.has_attention_gate
    visible = min(prompt, window or prompt)  # How many of the prompt's tokens a response sees.
    if _uses_flash(spec):
        # Attention saves its inputs and its output, which Ulysses holds before and after the exchange.
        elements = packed.tokens * (2 * keys + (2 if spec.sequence_size == 1 else 3) * queries)
        # These two calls get gathered copies of their inputs.
        if window:
            elements += packed.tokens * queries + packed.prompts * packed.responses * visible * 2 * keys
        if decoder.has_bidirectional_images:
            elements += packed.prompts * prompt * 2 * (queries + keys)
    else:  # Each response attends to its own copy of the prompt's keys and values, through a mask.
        seen, reach = prompt + packed.responses * (visible + response), (window or math.inf) + QUERY_BLOCK
        mask = response * min(reach, visible + response / 2)
        if decoder.has_bidirectional_images or visible < prompt:
            mask += prompt * min(reach, prompt / 2)
        elements = packed.tokens * 3 * queries + packed.prompts * (2 * seen * keys + mask * math.ceil(queries / keys))
    return packed.tokens * around + size * elements


def _tower_bytes(model: ModelSize, spec: ModelSpec, packed: PackedShape, trains: bool) -> tuple[float, float]:
    """Returns what the tower and the aligner keep until the backward pass, and the peak on top of that in a block."""
    if not model.family.reads_images:
        return 0, 0
    vision, family, size = model.vision, model.family, spec.device.compute_dtype.itemsize
    # The plan does not tell a prompt's text from its images, and counts all of it as image tokens.
    # Prompts are spread along the packed sequence, so each rank's shard has its part of them.
    prompts = min(packed.prompts, math.ceil(packed.prompts / spec.sequence_size))
    tail = min(packed.lengths.tail_images, packed.lengths.response)
    image_tokens = min(prompts * (packed.lengths.prompt + packed.responses * tail), packed.tokens / spec.sequence_size)
    if (tile := model.smallest_image_tokens) > 1:  # A rank computes whole tiles, and a blank one if it has none.
        tiles = prompts * (packed.lengths.prompt // tile + packed.responses * (tail // tile))
        image_tokens = tile * max(1, min(math.ceil(image_tokens / tile), tiles))
    patches = image_tokens * family.merge_size**2
    inputs, wide = (patches * size * width for width in (vision.hidden_size, vision.intermediate_size))
    # A block saves the inputs and outputs of two norms and of attention. SDPA also keeps the whole QKV projection.
    saved = (8 if _uses_flash(spec) else 11) * inputs + 2 * wide
    if vision.has_gated_mlp:
        saved += (1 if _is_compiled(model, spec) else 2) * wide
    if vision.has_rms_norm:  # Each of the two norms keeps an fp32 copy of its input.
        saved += 2 * 4 * inputs / size
    recomputed = spec.config.recomputed(model.blocks, model.layers)
    kept, working = _LayerBytes(inputs, saved, 2 * wide).stack(model.blocks, trains, recomputed)
    if trains:
        pixels = patches * vision.values_per_patch * size
        kept += pixels + 3 * inputs * (1 + vision.deepstack_features)  # Each merger keeps three tensors.
    return kept, working
