"""The published models' dimensions, by `model` choice, for planning a job whose pretrained model is out of reach."""

import re
from dataclasses import dataclass
from typing import Any

_QWEN3_SMALL = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
_QWEN3_LARGE = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "deepstack_visual_indexes": [8, 16, 24]}
_QWEN25_SMALL = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420}
_QWEN25_LARGE = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3456}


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
    vision: dict[str, Any]
    is_tied: bool = False
    experts: int = 0

    def config_json(self) -> dict[str, Any]:
        """Returns the entries of config.json that decide the model's size.

        Transformers' defaults serve for the rest.
        """
        text = {"num_hidden_layers": self.layers, "hidden_size": self.hidden, "vocab_size": self.vocabulary}
        text |= {"num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads}
        text |= {"intermediate_size": self.width, "max_position_embeddings": 128_000}
        model_type = "qwen2_5_vl"
        if self.name.startswith("Qwen3"):
            model_type = "qwen3_vl_moe" if self.experts else "qwen3_vl"
            text |= {"head_dim": 128, "max_position_embeddings": 262_144}
        if self.experts:
            text |= {"num_experts": self.experts, "num_experts_per_tok": 8, "moe_intermediate_size": self.width}
        return {
            "model_type": model_type,
            "text_config": text,
            "vision_config": {**self.vision, "num_heads": 16, "out_hidden_size": self.hidden},
            "tie_word_embeddings": self.is_tied,
        }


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
}


def architecture_of(path: str, chosen: str | None) -> Architecture | None:
    """Returns the architecture of a known hub id or of a folder named like one, or else of the `model` choice."""
    for known in ARCHITECTURES.values():
        if re.search(rf"(^|/){re.escape(known.name)}-(Instruct|Thinking)/?$", path, re.IGNORECASE):
            return known
    return ARCHITECTURES.get(chosen or "")
