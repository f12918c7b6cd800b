"""What LookOnce must know about a model family. All contact with Transformers' internals is behind this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from workers.models.attention.packed import AttentionLayout

Grid = tuple[int, int, int]


@dataclass(frozen=True)
class Piece:
    """Pixels that the tower encodes independently of all others, and that fill one run of slots."""

    pixels: Tensor  # From 0 to 255.
    grid: Grid
    time_step: float = 1.0  # Positions from one frame of the grid to the next.
    is_video: bool = False


class Family(ABC):
    """`model` is always the family's stock `...ForConditionalGeneration`."""

    reads_video = False
    has_megatron_form = False
    embedding_name = "model.language_model.embed_tokens.weight"

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> None:
        """Set the limits in the processor itself, so that they are saved with it."""

    @abstractmethod
    def vision_inputs(self, processed: Any, kinds: list[str]) -> list[Piece]:
        """Split the processor's output for one prompt. `kinds` has "image" or "video" for each placeholder."""

    @abstractmethod
    def positions(self, image_mask: Tensor, pieces: list[Piece]) -> Tensor:
        """[tokens] bool -> [axes, tokens]."""

    @abstractmethod
    def tower(self, model: Any) -> nn.Module:
        """The vision tower. It may contain the aligner."""

    @abstractmethod
    def layers(self, model: Any) -> tuple[nn.ModuleList, nn.ModuleList]:
        """The tower's blocks, and the decoder's."""

    @property
    @abstractmethod
    def merge_size(self) -> int:
        """A square of so many patches a side becomes one token."""

    @abstractmethod
    def blank(self) -> Piece:
        """The smallest input that the tower takes: one token."""

    @abstractmethod
    def aligners(self, model: Any) -> list[nn.Module]:
        """One module for each output of `run_tower`."""

    @abstractmethod
    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        """Features before the aligner: the last layer's, then each DeepStack tap's.

        Those of several inputs are the inputs' own, joined along the first axis.
        """

    @abstractmethod
    def align(self, model: Any, features: list[Tensor]) -> list[Tensor]:
        """Each output of `run_tower` -> [image tokens, hidden]."""

    @abstractmethod
    def run_decoder(
        self,
        model: Any,
        embeddings: Tensor,  # [tokens, hidden]
        positions: Tensor,  # [axes, tokens]
        image_mask: Tensor,  # [tokens] bool
        deepstack: list[Tensor],  # each [image tokens, hidden]
        layout: AttentionLayout,
    ) -> Tensor:
        """Final hidden states, [tokens, hidden]."""

    @property
    def deepstack_taps(self) -> int:
        return len(getattr(self.config.vision_config, "deepstack_visual_indexes", ()))

    def routers(self, model: Any) -> dict[int, nn.Module]:
        """Of the decoder layers that have experts. Each gives logits, the chosen experts' weights, and those."""
        layers: Any = self.layers(model)[1]
        return {index: layer.mlp.gate for index, layer in enumerate(layers) if hasattr(layer.mlp, "experts")}

    def rotary(self, model: Any) -> nn.Module:
        """(any tensor of the compute type, positions [axes, 1, tokens]) -> cos and sin, each [1, tokens, head dim]."""
        return model.model.language_model.rotary_emb

    def weight_name(self, stored: str) -> str:
        """What Transformers calls, in memory, the tensor that a checkpoint stores under this name."""
        return stored

    def is_transposed(self, name: str, stored_shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether a checkpoint with these shapes stores the tensor with its last two axes swapped."""
        return False

    def tokens_in(self, grid: Grid) -> int:
        return math.prod(grid) // self.merge_size**2

    def image_tokens(self, processor: Any, sizes: list[tuple[int, int]]) -> list[int]:
        """How many tokens replace the placeholder of an image of each height and width."""
        return processor._get_num_multimodal_tokens(image_sizes=sizes).num_image_tokens

    def resized(self, processor: Any, height: int, width: int) -> tuple[int, int]:
        """An image's size as the model sees it, if the family keeps its shape."""
        return height, width

    def box_extent(self, processor: Any, height: int, width: int) -> tuple[int, int]:
        """The coordinates that the model gives to an image's bottom and right edges."""
        return self.resized(processor, height, width)

    def reads_prompts_of(self, other: "Family") -> bool:
        """Whether the other model's token ids, positions and pixels mean the same to this one."""

        def interface(family: Family) -> tuple[object, ...]:
            return type(family), family.config.image_token_id, family.config.vision_config.patch_size

        return interface(self) == interface(other)

    def parts(self, model: Any) -> dict[str, list[nn.Parameter]]:
        """Each parameter under one of vision, aligner and language; the output head is language."""
        aligner = {id(weight) for module in self.aligners(model) for weight in module.parameters()}
        vision = {id(weight) for weight in self.tower(model).parameters()}
        parts: dict[str, list[nn.Parameter]] = {"vision": [], "aligner": [], "language": []}
        for weight in model.parameters():
            part = "aligner" if id(weight) in aligner else "vision" if id(weight) in vision else "language"
            parts[part].append(weight)
        return parts


def head_dim(text: Any) -> int:
    """Of a text config. Qwen3-VL's heads need not add up to its hidden size."""
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def decode_row(decoder: Any, embeddings: Tensor, position_ids: Tensor, layout: AttentionLayout, **extra: Any) -> Tensor:
    """Run a stock decoder on one row. The layout owns any KV cache, so Transformers keeps none."""
    output = decoder(inputs_embeds=embeddings[None], position_ids=position_ids, use_cache=False, layout=layout, **extra)
    return output.last_hidden_state[0]
