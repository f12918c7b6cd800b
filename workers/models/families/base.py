"""The interface of a model family: the only code that reads a Transformers config or finds a model's parts."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from workers.batch import Prompt
from workers.models.attention.packed import IMPLEMENTATION, AttentionLayout
from workers.models.engine_inputs import EnginePrompt, EngineQuirks
from workers.models.families.dims import DecoderDims, ExpertDims, VisionDims

Grid = tuple[int, int, int]  # The number of patches in time, height and width.
HEAD_WEIGHT = "lm_head.weight"


@dataclass(frozen=True)
class Piece:
    """An image, a tile or some video frames: the tower encodes it on its own, into consecutive image tokens."""

    pixels: Tensor  # [patches or tiles, ...], with values from 0 to 255
    grid: Grid
    time_step: float = 1.0  # How far the time position advances from one frame of the grid to the next.
    is_video: bool = False


class Family(ABC):
    """Describes one model of a family, and knows how to feed it and run its parts.

    A `model` argument is always the family's unmodified `...ForConditionalGeneration` or `...ForCausalLM`.
    """

    label: str  # The family's name in messages.
    model_type: str  # Only a user's family sets this: the `model_type` in the config.json of the models that it is for.
    decoder_path = "model.language_model"  # The decoder's name within the model.
    tower_path: str  # The vision tower's name within the model.
    control_tokens: str  # A regular expression for the tokens that delimit turns and images under its own template.
    delimits_images = False  # True if the processor, and not the chat template, writes the tokens around an image.
    # The files' tensors whose names start so belong to no module that Transformers builds. An export keeps them.
    unused_prefixes: tuple[str, ...] = ()
    reads_images = True
    reads_video = False
    has_dynamic_resolution = False  # True if the tower takes an image of any size, which `resized` then gives.
    has_megatron_form = False  # True if workers/training/megatron builds the same decoder layers.
    has_qk_norm = False
    has_attention_gate = False  # True if `q_proj` also gives a sigmoid gate for each head's output.
    has_zero_centered_norms = False  # True if the decoder's RMS norms multiply by 1 + weight.
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")  # Those that it implements.
    # The two fusions replace modules by code that assumes their formulas, so a family must opt in.
    # `fuses_norms` requires RMS norms that compute `weight * normalised`, and not `(1 + weight) * normalised`.
    fuses_norms = False
    # `fuses_layers` requires that too, and Llama's layers: rotary embeddings over the two halves of the whole head,
    # and separate q, k, v, gate and up projections. Norms on queries and keys are allowed.
    fuses_layers = False

    def __init__(self, config: Any) -> None:
        self.config = config

    # The model's description.

    @property
    def name(self) -> str:
        """The `model_type` in the model's config.json."""
        return self.config.model_type

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def activation(self) -> str:
        """Transformers' name for the activation in the decoder's MLPs."""
        return self.text_config.hidden_act

    def unsupported(self) -> Iterator[str]:
        """Yields each setting of the config that asks for something that is not implemented, as `name=value`."""
        text = self.text_config
        for name in ("use_sliding_window", "attn_logit_softcapping", "final_logit_softcapping"):
            if value := getattr(text, name, None):
                yield f"{name}={value}"
        for name in ("logit_scale", "logits_scaling"):  # Cohere's and Granite's, which a user's family may meet.
            if (value := getattr(text, name, None)) not in (None, 1):
                yield f"{name}={value}"
        for kind in sorted({*(getattr(text, "layer_types", None) or ())} - {*self.layer_types}):
            yield f"layer_types={kind}"
        # Its frequencies depend on the longest sequence in a pass, and so on what else is packed with a sequence.
        if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
            yield "rope_type=longrope"

    def layers_of_type(self, kind: str) -> tuple[int, ...]:
        """Returns the indices of the decoder's layers of one of Transformers' `layer_types`."""
        text = self.text_config
        usual = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
        kinds = getattr(text, "layer_types", None) or [usual] * text.num_hidden_layers
        return tuple(index for index, own in enumerate(kinds) if own == kind)

    @functools.cached_property
    def decoder(self) -> DecoderDims:
        text, experts = self.text_config, None
        if getattr(text, "num_experts", 0):
            shared = getattr(text, "shared_expert_intermediate_size", 0)
            experts = ExpertDims(text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size, shared)
        return DecoderDims(
            layers=text.num_hidden_layers,
            hidden_size=text.hidden_size,
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_dim=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
            intermediate_size=getattr(text, "intermediate_size", 0),
            vocab_size=text.vocab_size,
            context_length=text.max_position_embeddings,
            norm_eps=text.rms_norm_eps,
            has_qk_norm=self.has_qk_norm,
            experts=experts,
            sliding_window=getattr(text, "sliding_window", None) or 0,
            windowed_layers=self.layers_of_type("sliding_attention"),
        )

    @property
    @abstractmethod
    def vision(self) -> VisionDims: ...

    @property
    @abstractmethod
    def merge_size(self) -> int:
        """The side, in patches, of the square that becomes one image token."""

    @property
    def placeholder_ids(self) -> list[int]:
        """The ids of the tokens whose embeddings are replaced by image or video features."""
        return [self.config.image_token_id, *([self.config.video_token_id] if self.reads_video else [])]

    def reads_prompts_of(self, other: "Family") -> bool:
        """Returns whether the other model's token ids, positions and pixels mean the same to this model."""

        def interface(family: Family) -> tuple[object, ...]:
            return type(family), family.placeholder_ids[:1], family.vision.patch_size

        return interface(self) == interface(other)

    @property
    def image_format(self) -> dict[str, object]:
        """What else the config says about how pixels become tokens and positions, by the name that messages give it."""
        return {
            "merge size": self.merge_size,
            "number of values in a patch": self.vision.values_per_patch,
            "tile size": self.vision.tile_size,
            "time positions a second": getattr(self.config.vision_config, "tokens_per_second", None),
        }

    # Loading.

    def build_model(self) -> Any:
        """Builds the Transformers model in fp32, with a decoder whose attention follows an `AttentionLayout`."""
        return transformers.AutoModelForImageTextToText.from_config(
            copy.deepcopy(self.config),
            dtype=torch.float32,
            attn_implementation={"text_config": IMPLEMENTATION, "vision_config": "sdpa"},
        )

    def load_processor(self, folder: Path) -> Any:
        return transformers.AutoProcessor.from_pretrained(folder)

    def stop_tokens(self, generation_config: dict[str, Any] | None) -> list[int]:
        """Returns the end-of-sequence ids in the generation config or, without one, in the model's config."""
        if generation_config is None:
            declared = transformers.GenerationConfig.from_model_config(self.config).eos_token_id
        else:
            declared = generation_config.get("eos_token_id")
        if declared is None:
            return []
        return declared if isinstance(declared, list) else [declared]

    @property
    def embedding_name(self) -> str:
        return f"{self.decoder_path}.embed_tokens.weight"

    @property
    def ties_embeddings(self) -> bool:
        return self.config.tie_word_embeddings

    def weight_name(self, stored: str) -> str:
        """Returns the name that a tensor has in the loaded model, given its name in the model's files."""
        return stored

    def is_transposed(self, name: str, stored_shapes: Mapping[str, Sequence[int]]) -> bool:
        """Returns whether files with tensors of these shapes store this one with its last two axes swapped."""
        return False

    # Preprocessing.

    @abstractmethod
    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> None:
        """Sets the limits on an image's size in the processor itself, so that they are saved with it."""

    @abstractmethod
    def vision_inputs(self, processed: Any, modalities: list[str]) -> list[Piece]:
        """Splits the processor's output for one prompt into the tower's inputs.

        `modalities` has "image" or "video" for each placeholder of the prompt.
        """

    def positions(self, image_mask: Tensor, pieces: list[Piece]) -> Tensor:
        """Returns a prompt's position ids, [axes, tokens], given its bool mask of image tokens, [tokens]."""
        return torch.arange(len(image_mask))[None]

    @abstractmethod
    def blank(self) -> Piece:
        """Returns the smallest input that the tower takes."""

    def tokens_in(self, grid: Grid) -> int:
        """Returns how many image tokens a grid of patches becomes."""
        return math.prod(grid) // self.merge_size**2

    def image_tokens(self, processor: Any, sizes: list[tuple[int, int]]) -> list[int]:
        """Returns how many tokens replace the placeholder of an image, for each (height, width)."""
        return processor._get_num_multimodal_tokens(image_sizes=sizes).num_image_tokens

    def with_image_delimiters(self, processor: Any, text: str) -> str:
        """Adds to a prompt's text what the processor writes around each placeholder, beyond `image_tokens`."""
        return text

    def resized(
        self, processor: Any, height: int, width: int, min_pixels: float | None = None, max_pixels: float | None = None
    ) -> tuple[int, int]:
        """Returns an image's size after resizing, or its original size if the family does not keep its aspect ratio.

        The limits default to the processor's.
        """
        return height, width

    def box_extent(self, height: int, width: int) -> tuple[int, int]:
        """Returns the coordinates that the model's bounding boxes give to a resized image's bottom and right edges."""
        return height, width

    # The model's modules.

    def tower(self, model: Any) -> nn.Module:
        """Returns the vision tower, which may contain the aligner."""
        return model.get_submodule(self.tower_path)

    @abstractmethod
    def layers(self, model: Any) -> tuple[nn.ModuleList, nn.ModuleList]:
        """Returns the tower's blocks and the decoder's layers."""

    @abstractmethod
    def aligners(self, model: Any) -> list[nn.Module]:
        """Returns the modules that project the tower's features into the decoder, one per output of `run_tower`."""

    def routers(self, model: Any) -> dict[int, nn.Module]:
        """Returns the router of each MoE layer, by the layer's index.

        A router returns its logits, the chosen experts' weights and the chosen experts' indices.
        """
        layers: Any = self.layers(model)[1]
        return {index: layer.mlp.gate for index, layer in enumerate(layers) if hasattr(layer.mlp, "experts")}

    def rotary(self, model: Any) -> nn.Module:
        """Returns the decoder's rotary embedding.

        It takes any tensor of the compute dtype and positions [axes, 1, tokens], and returns cos and sin, each
        [1, tokens, head dim].
        """
        return model.get_submodule(self.decoder_path).rotary_emb

    def parts(self, model: Any) -> dict[str, list[nn.Parameter]]:
        """Sorts the parameters into "vision", "aligner" and "language". The output head counts as language."""
        aligner = {id(weight) for module in self.aligners(model) for weight in module.parameters()}
        vision = {id(weight) for weight in self.tower(model).parameters()}
        parts: dict[str, list[nn.Parameter]] = {"vision": [], "aligner": [], "language": []}
        for weight in model.parameters():
            part = "aligner" if id(weight) in aligner else "vision" if id(weight) in vision else "language"
            parts[part].append(weight)
        return parts

    def set_tower_attention(self, model: Any, implementation: str) -> None:
        """Makes the tower use a function that is registered with Transformers' `AttentionInterface`.

        It is set on the built model, since during the build a name with "flash" makes Transformers look for flash-attn.
        """
        tower: Any = self.tower(model)
        tower.config._attn_implementation = implementation

    def compile_tower(self, model: Any) -> None:  # noqa: B027  It is optional.
        """Replaces modules of the tower by fused or compiled ones, if the family has any."""

    def set_experts_implementation(self, model: Any, implementation: str) -> None:
        """Makes the experts, if any, use a function that is registered in Transformers' `ALL_EXPERTS_FUNCTIONS`."""
        model.config.get_text_config()._experts_implementation = implementation

    # The forward pass.

    @abstractmethod
    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        """Returns the tower's features before the aligner: the last block's, and then the DeepStack features.

        Each tensor has the features of all inputs, concatenated along the first axis. No input affects another's.
        """

    @abstractmethod
    def align(self, model: Any, features: list[Tensor]) -> list[Tensor]:
        """Projects each output of `run_tower` to [image tokens, hidden]."""

    def run_decoder(
        self,
        model: Any,
        embeddings: Tensor,  # [tokens, hidden]
        positions: Tensor,  # [axes, tokens]
        image_indices: Tensor,  # [image tokens]
        deepstack: list[Tensor],  # each [image tokens, hidden]
        layout: AttentionLayout,
    ) -> Tensor:
        """Runs the decoder on a packed sequence, and returns its final hidden states, [tokens, hidden]."""
        position_ids = positions if len(positions) == 1 else positions[:, None]
        return decode_row(model.get_submodule(self.decoder_path), embeddings, position_ids, layout)

    # vLLM and SGLang. `engine` is "vllm" or "sglang". A family that overrides none of these has only the native engine.

    def engine_quirks(self, engine: str) -> EngineQuirks | None:
        """Returns how the engine's implementation of the model differs from Transformers', or None if it has none."""
        return None

    def engine_prompt(self, engine: str, prompt: Prompt) -> EnginePrompt:
        """Describes a prompt as the engine's own processor would, so that nothing is resized or expanded again."""
        raise NotImplementedError(f"{engine} has no {self.name} model.")

    def engine_config(self, stored: dict[str, Any], stop_token: int) -> dict[str, Any]:
        """Returns the config.json that the engines read, given the pretrained model's."""
        config = copy.deepcopy(stored)
        for section in (config, config.get("text_config", {})):
            section["eos_token_id"] = stop_token  # SGLang always stops at this token.
        return config

    def with_context_length(self, stored: dict[str, Any], tokens: int) -> dict[str, Any]:
        """Returns a copy of a config.json in which the decoder's context has this many tokens."""
        config = copy.deepcopy(stored)
        config.get("text_config", config)["max_position_embeddings"] = tokens
        return config

    @property
    def rope_depends_on_context(self) -> bool:
        """Whether a position's rotation changes with the length of the context."""
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        # A model with several types of layer has a section for each.
        sections = [section for section in (rope, *rope.values()) if isinstance(section, dict)]
        return any(section.get("rope_type") in ("dynamic", "longrope") for section in sections)


def decode_row(decoder: Any, embeddings: Tensor, position_ids: Tensor, layout: AttentionLayout) -> Tensor:
    """Runs a Transformers decoder on one packed sequence. The layout owns any KV cache, so Transformers keeps none."""
    output = decoder(inputs_embeds=embeddings[None], position_ids=position_ids, use_cache=False, layout=layout)
    return output.last_hidden_state[0]
