"""What one micro-batch holds on a rank, counted from the tensors that autograd saves. All sizes are bytes."""

import math
from dataclasses import dataclass

from trainer.plan.models import ModelSize
from workers.rank import ModelSpec
from workers.training.micro_batches import MicroBatchLimit

# Tensors of [chunk, vocabulary] in fp32 that exist at once. Megatron's are autograd's, and are not reused.
_LOGIT_COPIES, _SPLIT_LOGIT_COPIES = 2, 5


@dataclass(frozen=True)
class Lengths:
    """The longest prompt and response."""

    prompt: int
    response: int


@dataclass(frozen=True)
class Row:
    """The largest packed row: so many prompts, each with so many responses."""

    prompts: float
    responses: int
    lengths: Lengths

    @classmethod
    def largest(cls, spec: ModelSpec, limit: MicroBatchLimit, lengths: Lengths, groups: int, n: int) -> "Row":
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


def activations(model: ModelSize, spec: ModelSpec, row: Row, trains: bool, layers: int, stage: int = 0) -> float:
    """On a stage of so many layers. Before its first backward pass, a stage sends a micro-batch to each later one."""
    size, tensor = spec.device.compute_dtype.itemsize, spec.megatron.sizes.tensor if spec.megatron else 1
    recomputes, in_flight = spec.config.enable_gradient_checkpointing, spec.stages - stage

    def stack(count: int, one: float, inputs: float, redone: int, together: int = 1) -> tuple[float, float]:
        """What stays until the backward pass, and what exists besides while that redoes `together` layers."""
        if not trains:
            return 0, one / 2
        return redone / together * inputs + (count - redone) * one, one * (0.25 + min(together, redone))

    states = row.tokens * model.text.hidden_size * size / spec.ranks_per_row
    kept, working = stack(layers, _layer(model, row, size) / spec.ranks_per_row, states, *_recomputed(spec, layers))
    if stage == 0 and model.tower_trains:
        # The plan does not tell a prompt's text from its pictures, and takes all of it for pictures.
        image_tokens = min(row.prompts * row.lengths.prompt, row.tokens / spec.sequence_size)
        patches = image_tokens * model.checkpoint.family.merge_size**2
        inputs = patches * model.vision.hidden_size * size
        tower_kept, tower_working = stack(
            model.blocks, patches * _block_per_patch(model, size), inputs, model.blocks * recomputes
        )
        pixels = patches * 3 * getattr(model.vision, "temporal_patch_size", 1) * model.vision.patch_size**2 * size
        kept += tower_kept + pixels + 3 * inputs * (1 + model.checkpoint.family.deepstack_taps)
        working = max(working, tower_working)
    if in_flight == 1 and not model.is_critic:
        chunk = min(spec.config.logits_chunk_size, row.prompts * row.responses * row.lengths.response)
        copies = _SPLIT_LOGIT_COPIES if spec.megatron else _LOGIT_COPIES
        working = max(working, copies * chunk * model.text.vocab_size * 4 / tensor)
    return (kept + 3 * states) * (in_flight if trains else 1) + working


def _recomputed(spec: ModelSpec, layers: int) -> tuple[int, int]:
    """How many of the decoder's layers, and how many at once."""
    typed = spec.megatron.overrides if spec.megatron else {}
    if not typed.get("recompute_granularity", spec.config.enable_gradient_checkpointing):
        return 0, 1
    count = typed.get("recompute_num_layers") or 1
    return (min(count, layers), 1) if typed.get("recompute_method") == "block" else (layers, count)


def _layer(model: ModelSize, row: Row, size: int) -> float:
    text = model.text
    queries, keys = (heads * model.head_dim for heads in (text.num_attention_heads, text.num_key_value_heads))
    # A norm keeps its input in fp32, and its output before and after the weight.
    per_token = 2 * (4 + 2 * size) * text.hidden_size + 3 * size * queries
    if model.checkpoint.config.model_type.startswith("qwen3"):
        per_token += (4 + size) * (queries + keys)
    if model.experts:
        per_token += size * text.num_experts_per_tok * (4 * text.moe_intermediate_size + 2 * text.hidden_size)
    else:
        per_token += size * 4 * text.intermediate_size
    # Each response attends to its own copy of the prompt's keys and values, through a mask.
    seen = row.lengths.prompt + row.responses * (row.lengths.prompt + row.lengths.response)
    mask = row.lengths.response * (row.lengths.prompt + row.lengths.response / 2) * math.ceil(queries / keys)
    return row.tokens * per_token + row.prompts * size * (2 * seen * keys + mask)


def _block_per_patch(model: ModelSize, size: int) -> float:
    is_gated = model.checkpoint.config.model_type == "qwen2_5_vl"
    return size * (11 * model.vision.hidden_size + (4 if is_gated else 2) * model.vision.intermediate_size)
