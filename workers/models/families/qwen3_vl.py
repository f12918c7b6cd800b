"""Qwen3-VL, dense and MoE. DeepStack adds features from inside the tower to the first decoder layers' outputs.

The MoE differs only inside its decoder layers, which run as Transformers built them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.vision_utils import get_vision_interpolation_indices_and_weights

from workers.models.attention.packed import AttentionLayout
from workers.models.engine_inputs import STACKED_EXPERTS, EngineQuirks
from workers.models.families.base import Grid, Piece
from workers.models.families.dims import VisionDims
from workers.models.families.qwen import JoinPatches, QwenFamily


class Qwen3VL(QwenFamily):
    label = "Qwen3-VL"
    has_qk_norm = True

    @property
    def vision(self) -> VisionDims:
        return replace(super().vision, deepstack_features=len(self.config.vision_config.deepstack_visual_indexes))

    def video_pieces(self, video: Piece, processed: Any, index: int) -> list[Piece]:
        """Makes each pair of frames an input of its own. The processor writes its timestamp before it, as text."""
        frames, height, width = video.grid
        return [Piece(pixels, (1, height, width), is_video=True) for pixels in video.pixels.chunk(frames)]

    def box_extent(self, height: int, width: int) -> tuple[int, int]:
        return 1000, 1000

    def is_transposed(self, name: str, stored_shapes: Mapping[str, Sequence[int]]) -> bool:
        """Detects experts that are stored as [experts, in, out], as the published ones are.

        One of a layer's two expert tensors may be square, but never both, so the shapes of both are checked.
        """
        layer, is_expert, _ = name.partition(".experts.")
        if not is_expert:
            return False
        hidden, width = self.config.text_config.hidden_size, self.config.text_config.moe_intermediate_size
        in_memory = {"gate_up_proj": [2 * width, hidden], "down_proj": [hidden, width]}
        return any(
            list(stored_shapes.get(f"{layer}.experts.{tensor}", []))[1:] == shape[::-1] != shape
            for tensor, shape in in_memory.items()
        )

    def aligners(self, model: Any) -> list[nn.Module]:
        return [model.model.visual.merger, *model.model.visual.deepstack_merger_list]

    def tower_indices(self, tower: Any, grids: Tensor) -> dict[str, Any]:
        indices, weights = get_vision_interpolation_indices_and_weights(
            grids, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, self.merge_size
        )
        return super().tower_indices(tower, grids) | {"interp_indices": indices, "interp_weights": weights}

    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        join = JoinPatches(self.merge_size**2)
        joins = nn.ModuleList([join] * self.vision.deepstack_features)
        output = self.call_tower(model, pixels, grids, merger=join, deepstack_merger_list=joins)
        return [output.pooler_output, *output.deepstack_features]

    def run_decoder(
        self,
        model: Any,
        embeddings: Tensor,
        positions: Tensor,
        image_indices: Tensor,
        deepstack: list[Tensor],
        layout: AttentionLayout,
    ) -> Tensor:
        """Runs the layers in a loop of its own, since Transformers' adds DeepStack by a mask, which stalls the host."""
        decoder, hidden = model.model.language_model, embeddings[None]
        tables = decoder.rotary_emb(hidden, positions[:, None])
        for index, layer in enumerate(decoder.layers):
            hidden = layer(hidden, position_embeddings=tables, layout=layout)
            if index < len(deepstack):
                hidden = hidden.index_add(1, image_indices, deepstack[index][None])
        return decoder.norm(hidden)[0]

    def engine_quirks(self, engine: str) -> EngineQuirks | None:
        # Both engines expect the experts in their published layout, [experts, in, out].
        quirks = replace(self.common_quirks(engine), transposed_weights=STACKED_EXPERTS)
        if engine == "vllm":
            return quirks
        # SGLang's MoE assumes three DeepStack features.
        layers = range(self.vision.deepstack_features)
        return replace(quirks, decoder_attributes={"deepstack_embed_to_decoder_layer": layers})

    def engine_config(self, stored: dict[str, Any], stop_token: int) -> dict[str, Any]:
        config = super().engine_config(stored, stop_token)
        if self.decoder.experts:
            # Transformers always normalises the chosen experts' weights, and may not save the key.
            config["text_config"]["norm_topk_prob"] = True
        return config
