"""A role's Megatron layout from its keys, and whether the ranks and the model allow it."""

import math
from collections.abc import Iterator
from dataclasses import fields

from conf.errors import Refusal
from conf.megatron_schema import MegatronConfig
from workers.models.checkpoint import Checkpoint
from workers.training.megatron.spec import MegatronSpec, Sizes, stage_lengths

SIZE_KEYS = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "context": "context_parallel_size",
    "expert": "expert_model_parallel_size",
    "expert_tensor": "expert_tensor_parallel_size",
}


def megatron_spec(own: MegatronConfig, actor: MegatronConfig) -> MegatronSpec:
    keys = (SIZE_KEYS[member.name] for member in fields(Sizes))
    sizes = Sizes(*(getattr(own, key) or getattr(actor, key) or 1 for key in keys))
    return MegatronSpec(own, sizes, actor.override_transformer_config | own.override_transformer_config)


def layout_problems(spec: MegatronSpec, checkpoint: Checkpoint, ranks: int, key: str) -> Iterator[str]:
    """Dense layers and experts are laid out over the same ranks independently."""
    sizes, text = spec.sizes, checkpoint.config.text_config
    experts, key_heads = getattr(text, "num_experts", 0), text.num_key_value_heads
    rules = [
        (("tensor", "pipeline", "context"), ranks, "ranks"),
        (("expert_tensor", "expert", "pipeline"), ranks, "ranks"),
        (("tensor", "context"), text.num_attention_heads, "attention heads"),
        (("tensor",), text.vocab_size, "tokens of the vocabulary"),
    ]
    if experts:
        rules += [(("expert",), experts, "experts"), (("expert_tensor",), text.moe_intermediate_size, "expert width")]
    else:
        rules += [(("tensor",), text.intermediate_size, "MLP width")]
        if sizes.expert * sizes.expert_tensor > 1:
            yield f"{checkpoint.path} has no experts. Remove the expert sizes from {key}."
    for names, number, what in rules:
        if number % (product := math.prod(getattr(sizes, name) for name in names)):
            named = " x ".join(SIZE_KEYS[name] for name in names)
            yield f"In {key}, {named} is {product}, which does not divide the {what}, {number}. Change one of them."
    if key_heads % sizes.tensor and sizes.tensor % key_heads:
        yield f"Make {key}.{SIZE_KEYS['tensor']} a divisor or a multiple of the {key_heads} key heads."
    try:
        stage_lengths(text.num_hidden_layers, sizes.pipeline, checkpoint.family.deepstack_taps, spec.overrides)
    except Refusal as refusal:
        yield f"In {key}: {refusal}"
