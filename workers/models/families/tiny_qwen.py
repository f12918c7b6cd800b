"""Writes small Qwen models with random weights and real processors, without any download."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

NAMES = ("tiny_qwen3vl", "tiny_qwen3vl_moe", "tiny_qwen25vl", "tiny_qwen35", "tiny_qwen35_moe")

_SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    """The sizes of a random model."""

    hidden: int = 128
    layers: int = 3
    heads: int = 4
    kv_heads: int = 2
    vision_width: int = 64
    vision_blocks: int = 3
    vision_head_dim: int = 32
    deepstack_blocks: tuple[int, ...] = (0, 1)
    experts: int = 4
    expert_width: int = 48
    vocabulary: int = 320
    max_image_tokens: int = 64
    # This is large, since with weights near zero, wrong positions and swapped images barely change the output.
    initial_scale: float = 0.1
    phrases: tuple[str, ...] = ()  # Each becomes one token, after the 263 of bytes and special tokens.


def write_random_checkpoint(folder: Path, name: str, shape: Shape) -> None:
    """Writes a model and its processor. `name` is one of `NAMES`. The same arguments give the same weights."""
    vocabulary = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()) + _SPECIAL_TOKENS)}
    config = _model_config(name, shape, vocabulary)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    for own, weight in model.named_parameters():
        if own.endswith(".A_log"):  # As built, a delta net forgets within a token or two, which would hide a leak.
            weight.data = torch.linspace(0.002, 0.05, len(weight)).log()
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    _processor(name, config.vision_config.patch_size, shape, vocabulary).save_pretrained(folder)


def _model_config(name: str, shape: Shape, vocabulary: dict[str, int]) -> Any:
    head_dim = shape.hidden // shape.heads
    spatial = head_dim * 5 // 32
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [head_dim // 2 - 2 * spatial, spatial, spatial]}
    text: dict[str, Any] = {
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.hidden,
        "intermediate_size": 3 * shape.hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": 4096,
        "initializer_range": shape.initial_scale,
        "rope_parameters": rope,
        "bos_token_id": vocabulary["<|endoftext|>"],
        "eos_token_id": vocabulary["<|im_end|>"],
    }
    vision: dict[str, Any] = {
        "depth": shape.vision_blocks,
        "hidden_size": shape.vision_width,
        "intermediate_size": 4 * shape.vision_width,
        "num_heads": shape.vision_width // shape.vision_head_dim,
        "out_hidden_size": shape.hidden,
        "initializer_range": shape.initial_scale,
    }
    common: dict[str, Any] = {
        "text_config": text,
        "vision_config": vision,
        "image_token_id": vocabulary["<|image_pad|>"],
        "video_token_id": vocabulary["<|video_pad|>"],
        "vision_start_token_id": vocabulary["<|vision_start|>"],
        "vision_end_token_id": vocabulary["<|vision_end|>"],
    }
    if name == "tiny_qwen25vl":
        # The windows have 2 x 2 tokens, so that even small images are reordered.
        vision.update(fullatt_block_indexes=[shape.vision_blocks - 1], window_size=56)
        return transformers.Qwen2_5_VLConfig(**common)
    text.update(head_dim=head_dim, rope_parameters={**rope, "mrope_interleaved": True})
    if name.startswith("tiny_qwen35"):
        return _qwen35_config(common, shape, has_experts=name.endswith("_moe"))
    vision.update(deepstack_visual_indexes=list(shape.deepstack_blocks), num_position_embeddings=64)
    if name == "tiny_qwen3vl":
        return transformers.Qwen3VLConfig(**common, tie_word_embeddings=True)
    text.update(num_experts=shape.experts, num_experts_per_tok=2, norm_topk_prob=True)
    text.update(moe_intermediate_size=shape.expert_width)
    return transformers.Qwen3VLMoeConfig(**common)


def _qwen35_config(common: dict[str, Any], shape: Shape, has_experts: bool) -> Any:
    text, quarter = common["text_config"], shape.hidden // shape.heads // 4
    # Half of each head is rotated.
    sections = [quarter - 2 * (quarter // 4), quarter // 4, quarter // 4]
    text["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": sections}
    text.update(
        layer_types=["full_attention" if index % 4 == 1 else "linear_attention" for index in range(shape.layers)]
    )
    text.update(linear_num_key_heads=shape.kv_heads, linear_num_value_heads=shape.heads)
    text.update(linear_key_head_dim=text["head_dim"], linear_value_head_dim=text["head_dim"])
    common["vision_config"]["num_position_embeddings"] = 64
    if not has_experts:
        return transformers.Qwen3_5Config(**common, tie_word_embeddings=True)
    text.update(num_experts=shape.experts, num_experts_per_tok=2, moe_intermediate_size=shape.expert_width)
    text.update(shared_expert_intermediate_size=text.pop("intermediate_size") // 6)
    return transformers.Qwen3_5MoeConfig(**common)


def _processor(name: str, patch_size: int, shape: Shape, vocabulary: dict[str, int]) -> Any:
    token_area = (2 * patch_size) ** 2
    size = {"shortest_edge": 4 * token_area, "longest_edge": shape.max_image_tokens * token_area}
    parts: dict[str, Any] = {
        "tokenizer": transformers.Qwen2Tokenizer(
            vocab=vocabulary, merges=[], eos_token="<|im_end|>", extra_special_tokens=_SPECIAL_TOKENS
        ),
        "image_processor": transformers.Qwen2VLImageProcessor(patch_size=patch_size, size=dict(size)),
        "chat_template": _CHAT_TEMPLATE,
    }
    parts["tokenizer"].add_tokens(list(shape.phrases))
    if name == "tiny_qwen25vl":
        return transformers.Qwen2_5_VLProcessor(video_processor=transformers.Qwen2VLVideoProcessor(size=size), **parts)
    return transformers.Qwen3VLProcessor(video_processor=transformers.Qwen3VLVideoProcessor(size=size), **parts)
