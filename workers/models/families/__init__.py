"""The supported model families. `FAMILIES` finds them by the `model_type` in a model's config.json."""

from workers.models.families.base import Family, Grid, Piece
from workers.models.families.dims import DecoderDims, VisionDims
from workers.models.families.gemma3 import Gemma3
from workers.models.families.glm4v import Glm4V
from workers.models.families.internvl import InternVL
from workers.models.families.qwen2_5_vl import Qwen25VL
from workers.models.families.qwen2_vl import Qwen2VL
from workers.models.families.qwen3_5 import Qwen35
from workers.models.families.qwen3_vl import Qwen3VL
from workers.models.families.smolvlm import SmolVLM, SmolVLM2
from workers.models.families.text import Llama, Qwen3, Qwen25, TextFamily

__all__ = ["FAMILIES", "DecoderDims", "Family", "Grid", "Piece", "TextFamily", "VisionDims"]

FAMILIES: dict[str, type[Family]] = {
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "gemma3": Gemma3,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen2_vl": Qwen2VL,
    "internvl": InternVL,
    "glm4v": Glm4V,
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3,
    "qwen2": Qwen25,
    "llama": Llama,
}
