"""Qwen3.5, dense and MoE: Qwen3-VL's tower without DeepStack, and a decoder most of whose layers are delta nets."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from workers.models.delta_net.layer import GatedDeltaNet
from workers.models.engine_inputs import EngineQuirks
from workers.models.families.base import Grid
from workers.models.families.dims import DecoderDims, DeltaNetDims, VisionDims
from workers.models.families.qwen import JoinPatches
from workers.models.families.qwen3_vl import Qwen3VL


class Qwen35(Qwen3VL):
    label = "Qwen3.5"
    layer_types = ("full_attention", "linear_attention")
    unused_prefixes = ("mtp.",)  # The head for multi-token prediction, which engines use for speculative decoding.
    has_attention_gate = True
    has_zero_centered_norms = True
    # Its norms multiply by 1 + weight, its attention has an output gate, and only a part of each head is rotated.
    fuses_norms = False
    fuses_layers = False

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        if self.text_config.hidden_act != "silu":  # The convolution's activation.
            yield f"hidden_act={self.text_config.hidden_act}"

    @functools.cached_property
    def decoder(self) -> DecoderDims:
        text = self.text_config
        net = DeltaNetDims(
            layers=self.layers_of_type("linear_attention"),
            key_heads=text.linear_num_key_heads,
            value_heads=text.linear_num_value_heads,
            key_dim=text.linear_key_head_dim,
            value_dim=text.linear_value_head_dim,
            kernel_size=text.linear_conv_kernel_dim,
        )
        return replace(super().decoder, delta_net=net if net.layers else None)

    @property
    def vision(self) -> VisionDims:
        return super(Qwen3VL, self).vision

    def build_model(self) -> Any:
        model = super().build_model()
        layers: Any = self.layers(model)[1]
        for index in self.layers_of_type("linear_attention"):
            layers[index].linear_attn = GatedDeltaNet(layers[index].linear_attn)
        return model

    def aligners(self, model: Any) -> list[nn.Module]:
        return [model.model.visual.merger]

    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        return [self.call_tower(model, pixels, grids, merger=JoinPatches(self.merge_size**2)).pooler_output]

    def engine_quirks(self, engine: str) -> EngineQuirks | None:
        if engine == "sglang" and not self._attention_interval:
            return None
        # Unlike Qwen3-VL's, the published experts have Transformers' layout, and so the engines expect that.
        return self.common_quirks(engine)

    def engine_config(self, stored: dict[str, Any], stop_token: int) -> dict[str, Any]:
        """Adds the keys that the engines read, and that Transformers drops or leaves at other values when it saves."""
        config = super().engine_config(stored, stop_token)
        config["vision_config"]["deepstack_visual_indexes"] = []
        config["text_config"] |= {
            "partial_rotary_factor": self.text_config.rope_parameters["partial_rotary_factor"],
            "tie_word_embeddings": self.ties_embeddings,
        }
        if self._attention_interval:
            config["text_config"]["full_attention_interval"] = self._attention_interval
        return config

    @property
    def _attention_interval(self) -> int | None:
        """The n for which every nth layer has attention, if there is one. SGLang does not read `layer_types`."""
        full, count = self.layers_of_type("full_attention"), self.decoder.layers
        interval = full[0] + 1 if full else count + 1
        return interval if full == tuple(range(interval - 1, count, interval)) else None
