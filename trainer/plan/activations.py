"""What one micro-batch holds on a rank, counted from the tensors that autograd saves. All sizes are bytes."""

import math
from dataclasses import dataclass

from trainer.plan.models import ModelSize
from workers.specs.model import ModelSpec
from workers.training.micro_batches import MicroBatchLimit

# Tensors of [chunk, vocabulary] in fp32 that exist at once. Megatron's are autograd's, and are not reused.
_LOGIT_COPIES, _SPLIT_LOGIT_COPIES = 2, 5


@dataclass(frozen=True)
class Lengths:
    """The longest prompt and response."""

    prompt: int
    response: int


@dataclass(frozen=True)
class PackedShape:
    """The largest packed row: so many prompts, each with so many responses."""

    prompts: float
    responses: int
    lengths: Lengths

    @classmethod
    def largest(cls, spec: ModelSpec, limit: MicroBatchLimit, lengths: Lengths, groups: int, n: int) -> "PackedShape":
        """Of a rank that gets `groups` groups of `n` responses."""
        budget = limit.tokens * spec.sequence_size
        fitting = limit.responses or (budget - lengths.prompt) // lengths.response
        responses = max(1, min(fitting, n)) if spec.config.share_prefix else 1
        part = lengths.prompt + responses * lengths.response
        prompts = limit.responses // responses if limit.responses else budget / part
        return cls(max(1, min(prompts, groups * n / responses)), responses, lengths)

    @property
    def tokens(self) -> float:
        return self.prompts * (self.lengths.prompt + self.responses * self.lengths.response)


@dataclass(frozen=True)
class Activations:
    """What exists at each point where a pass may peak. A backward pass meets them in this order."""

    at_head: float
    after_head: float
    in_last_layer: float
    in_first_layer: float
    in_tower: float

    @property
    def peak(self) -> float:
        return max(vars(self).values())


@dataclass(frozen=True)
class _Layer:
    """A decoder layer or a block of the tower, on one micro-batch."""

    inputs: float
    saved: float  # For its backward pass, with its inputs.
    temporary: float  # The widest tensors that exist besides, such as their gradients.

    def stack(self, count: int, trains: bool, redone: int, together: int = 1) -> tuple[float, float]:
        """What stays until the backward pass, and what exists besides while that redoes `together` layers."""
        if not trains:
            return 0, self.saved / 2 + self.temporary
        kept = redone / together * self.inputs + (count - redone) * self.saved
        return kept, self.saved * min(together, redone) + self.temporary


def activations(
    model: ModelSize, spec: ModelSpec, row: PackedShape, trains: bool, layers: int, stage: int = 0
) -> Activations:
    """On a stage of so many layers. Before its first backward pass, a stage sends a micro-batch to each later one."""
    tensor, in_flight = spec.megatron.sizes.tensor if spec.megatron else 1, spec.stages - stage
    layer = _layer(model, spec, row)
    kept, in_layer = layer.stack(layers, trains, *_recomputed(spec, layers))
    kept += 3 * layer.inputs  # The embeddings, and the last norm's input and output.
    tower_kept, in_tower = _tower(model, spec, row) if stage == 0 else (0, 0)
    logits = 0.0
    if in_flight == 1 and not model.is_critic:
        chunk = min(spec.config.logits_chunk_size, row.prompts * row.responses * row.lengths.response)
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


def _recomputed(spec: ModelSpec, layers: int) -> tuple[int, int]:
    """How many of the decoder's layers, and how many at once."""
    typed = spec.megatron.overrides if spec.megatron else {}
    if not typed.get("recompute_granularity", spec.config.enable_gradient_checkpointing):
        return 0, 1
    count = typed.get("recompute_num_layers") or 1
    return (min(count, layers), 1) if typed.get("recompute_method") == "block" else (layers, count)


def _uses_flash(spec: ModelSpec) -> bool:
    """Megatron's layers cannot be traced without a GPU, so they get the portable path's larger figures."""
    is_half = spec.device.compute_dtype.itemsize == 2
    return spec.device.kind == "cuda" and is_half and spec.config.allows_flash and not spec.megatron


def _layer(model: ModelSize, spec: ModelSpec, row: PackedShape) -> _Layer:
    decoder, size, flash = model.decoder, spec.device.compute_dtype.itemsize, _uses_flash(spec)
    queries, keys = decoder.heads * decoder.head_dim, decoder.kv_heads * decoder.head_dim
    # The fused norm keeps its input. Transformers' keeps that in fp32, and its output before the weight.
    norm = size if flash and model.family.fuses_norms else 4 + size
    per_token = 2 * (norm + size) * decoder.hidden_size
    if decoder.has_qk_norm:
        per_token += norm * (queries + keys)
    if experts := decoder.experts:
        # Each of a token's experts gets a copy of it, and gives a result that is weighted and put back in order.
        per_token += size * experts.per_token * (4 * experts.intermediate_size + 2 * decoder.hidden_size)
        temporary = size * experts.per_token * 2 * decoder.hidden_size
    else:
        per_token += size * 4 * decoder.intermediate_size
        temporary = size * 2 * decoder.intermediate_size
    if flash:  # Its inputs and its output, which Ulysses holds before and after the exchange.
        attention = row.tokens * size * (2 * keys + (2 if spec.sequence_size == 1 else 3) * queries)
    else:  # Each response attends to its own copy of the prompt's keys and values, through a mask.
        seen = row.lengths.prompt + row.responses * (row.lengths.prompt + row.lengths.response)
        mask = row.lengths.response * (row.lengths.prompt + row.lengths.response / 2) * math.ceil(queries / keys)
        attention = size * (row.tokens * 3 * queries + row.prompts * (2 * seen * keys + mask))
    tokens = row.tokens / spec.ranks_per_micro_batch
    return _Layer(
        tokens * size * decoder.hidden_size,
        tokens * per_token + attention / spec.ranks_per_micro_batch,
        tokens * temporary,
    )


def _tower(model: ModelSize, spec: ModelSpec, row: PackedShape) -> tuple[float, float]:
    """What the tower and the aligner keep until the backward pass, and what exists besides while a block runs."""
    vision, family, size = model.vision, model.family, spec.device.compute_dtype.itemsize
    # The plan does not tell a prompt's text from its pictures, and takes all of it for pictures.
    # Prompts are spread along the row, so a rank's stretch of it has its share of them.
    prompts = min(row.prompts, math.ceil(row.prompts / spec.sequence_size))
    image_tokens = min(prompts * row.lengths.prompt, row.tokens / spec.sequence_size)
    patches = image_tokens * family.merge_size**2
    inputs, wide = (patches * size * width for width in (vision.hidden_size, vision.intermediate_size))
    # Two norms' inputs and outputs, and attention's. SDPA also keeps the projection that its values are a view of.
    saved = (8 if _uses_flash(spec) else 11) * inputs + 2 * wide
    if vision.has_gated_mlp:
        saved += 2 * wide
    if vision.has_rms_norm:  # Each of the two norms keeps an fp32 copy of its input.
        saved += 2 * 4 * inputs / size
    redone = model.blocks * spec.config.enable_gradient_checkpointing
    kept, working = _Layer(inputs, saved, 2 * wide).stack(model.blocks, model.tower_trains, redone)
    if model.tower_trains:
        pixels = patches * vision.values_per_patch * size
        kept += pixels + 3 * inputs * (1 + vision.deepstack_features)  # Each merger keeps three tensors.
    return kept, working
