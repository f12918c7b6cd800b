"""The published models' dimensions, by `model` choice, for planning a job whose pretrained model is out of reach."""

import re
from dataclasses import dataclass, replace
from typing import Any

_QWEN3_SMALL = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
_QWEN3_LARGE = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "deepstack_visual_indexes": [8, 16, 24]}
_QWEN25_SMALL = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420}
_QWEN25_LARGE = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3456}
_QWEN35_TINY = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
_QWEN35_SMALL = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
_QWEN35_LARGE = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
# By the start of a model's name: its `model_type` without any `_moe`, the size of a head, and its context length.
_SERIES = {
    "Qwen2.5-VL-": ("qwen2_5_vl", None, 128_000),
    "Qwen3-VL-": ("qwen3_vl", 128, 262_144),
    "Qwen3.5-": ("qwen3_5", 256, 262_144),
    "Qwen3-": ("qwen3", 128, 40_960),
}


@dataclass(frozen=True)
class Architecture:
    """The dimensions of one published model."""

    name: str  # The name on the hub, without `-Instruct` or `-Thinking`.
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    width: int  # The intermediate size of the MLP, or of each expert.
    vocabulary: int
    vision: dict[str, Any] | None = None  # None for a text-only model.
    is_tied: bool = False
    experts: int = 0
    experts_per_token: int = 8
    linear_heads: int = 0  # The value heads of Qwen3.5's delta nets.
    context: int | None = None  # If it differs from the series'.

    def config_json(self) -> dict[str, Any]:
        """Returns the entries of config.json that decide the model's size.

        Transformers' defaults serve for the rest.
        """
        model_type, head_dim, context = next(value for start, value in _SERIES.items() if self.name.startswith(start))
        text = {"num_hidden_layers": self.layers, "hidden_size": self.hidden, "vocab_size": self.vocabulary}
        text |= {"num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads}
        text |= {"intermediate_size": self.width, "max_position_embeddings": self.context or context}
        if head_dim:
            text |= {"head_dim": head_dim}
        if self.experts:
            text |= {"num_experts": self.experts, "num_experts_per_tok": self.experts_per_token}
            text |= {"moe_intermediate_size": self.width}
        if self.linear_heads:
            text |= {"linear_num_value_heads": self.linear_heads}
        if self.linear_heads and self.experts:  # It has no dense layer, and a shared expert as wide as the others.
            text["shared_expert_intermediate_size"] = text.pop("intermediate_size")
        whole = {"model_type": model_type + "_moe" * bool(self.experts), "tie_word_embeddings": self.is_tied}
        if not self.vision:
            return whole | text
        vision = {"num_heads": 16, **self.vision, "out_hidden_size": self.hidden}
        return whole | {"text_config": text, "vision_config": vision}


def _qwen35(size: str, *decoder: int, **others: Any) -> Architecture:
    """Takes the layers, the hidden size, the heads, the key heads and the MLP's width."""
    layers, hidden, heads, kv_heads, width = decoder
    others.setdefault("vision", _QWEN35_LARGE)
    return Architecture(f"Qwen3.5-{size}", layers, hidden, heads, kv_heads, width, 248320, **others)


ARCHITECTURES = {
    "qwen3vl_2b": Architecture("Qwen3-VL-2B", 28, 2048, 16, 8, 6144, 151936, _QWEN3_SMALL, is_tied=True),
    "qwen3vl_4b": Architecture("Qwen3-VL-4B", 36, 2560, 32, 8, 9728, 151936, _QWEN3_SMALL, is_tied=True),
    "qwen3vl_8b": Architecture("Qwen3-VL-8B", 36, 4096, 32, 8, 12288, 151936, _QWEN3_LARGE),
    "qwen3vl_32b": Architecture("Qwen3-VL-32B", 64, 5120, 64, 8, 25600, 151936, _QWEN3_LARGE),
    "qwen3vl_30b": Architecture("Qwen3-VL-30B-A3B", 48, 2048, 32, 4, 768, 151936, _QWEN3_LARGE, experts=128),
    "qwen3vl_235b": Architecture("Qwen3-VL-235B-A22B", 94, 4096, 64, 4, 1536, 151936, _QWEN3_LARGE, experts=128),
    "qwen25vl_3b": Architecture("Qwen2.5-VL-3B", 36, 2048, 16, 2, 11008, 151936, _QWEN25_SMALL, is_tied=True),
    "qwen25vl_7b": Architecture("Qwen2.5-VL-7B", 28, 3584, 28, 4, 18944, 152064, _QWEN25_SMALL),
    "qwen25vl_32b": Architecture("Qwen2.5-VL-32B", 64, 5120, 40, 8, 27648, 152064, _QWEN25_LARGE),
    "qwen25vl_72b": Architecture("Qwen2.5-VL-72B", 80, 8192, 64, 8, 29568, 152064, _QWEN25_LARGE),
    "qwen35_0_8b": _qwen35("0.8B", 24, 1024, 8, 2, 3584, linear_heads=16, vision=_QWEN35_TINY, is_tied=True),
    "qwen35_2b": _qwen35("2B", 24, 2048, 8, 2, 6144, linear_heads=16, vision=_QWEN35_SMALL, is_tied=True),
    "qwen35_4b": _qwen35("4B", 32, 2560, 16, 4, 9216, linear_heads=32, vision=_QWEN35_SMALL, is_tied=True),
    "qwen35_9b": _qwen35("9B", 32, 4096, 16, 4, 12288, linear_heads=32),
    "qwen35_27b": _qwen35("27B", 64, 5120, 24, 4, 17408, linear_heads=48),
    "qwen35_35b": _qwen35("35B-A3B", 40, 2048, 16, 2, 512, linear_heads=32, experts=256),
    "qwen35_122b": _qwen35("122B-A10B", 48, 3072, 32, 2, 1024, linear_heads=64, experts=256),
    "qwen35_397b": _qwen35("397B-A17B", 60, 4096, 32, 2, 1024, linear_heads=64, experts=512, experts_per_token=10),
    "qwen3_0_6b": Architecture("Qwen3-0.6B", 28, 1024, 16, 8, 3072, 151936, is_tied=True),
    "qwen3_1_7b": Architecture("Qwen3-1.7B", 28, 2048, 16, 8, 6144, 151936, is_tied=True),
    "qwen3_4b": Architecture("Qwen3-4B", 36, 2560, 32, 8, 9728, 151936, is_tied=True),
    "qwen3_8b": Architecture("Qwen3-8B", 36, 4096, 32, 8, 12288, 151936),
    "qwen3_14b": Architecture("Qwen3-14B", 40, 5120, 40, 8, 17408, 151936),
    "qwen3_32b": Architecture("Qwen3-32B", 64, 5120, 64, 8, 25600, 151936),
    "qwen3_30b": Architecture("Qwen3-30B-A3B", 48, 2048, 32, 4, 768, 151936, experts=128),
    "qwen3_235b": Architecture("Qwen3-235B-A22B", 94, 4096, 64, 4, 1536, 151936, experts=128),
}


def architecture_of(path: str, chosen: str | None) -> Architecture | None:
    """Returns the architecture of a known hub id or of a folder named like one, or else of the `model` choice."""
    for known in ARCHITECTURES.values():
        pattern = rf"(^|/){re.escape(known.name)}(-(Base|Instruct|Thinking)(?P<update>-2507)?)?/?$"
        if named := re.search(pattern, path, re.IGNORECASE):
            return replace(known, context=262_144) if named["update"] else known
    return ARCHITECTURES.get(chosen or "")


def image_token_side(name: str) -> int:
    """Returns the pixels on a side of one image token, for the Qwen model of this name."""
    return 28 if name.lower().startswith("qwen2") else 32
