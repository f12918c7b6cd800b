"""What a family tells vLLM's and SGLang's processes about its model and its images.

All of it is plain data. Those processes may have another Python environment, so they import this module and no family.
"""

from dataclasses import dataclass, field
from typing import Any

STACKED_EXPERTS = (".experts.gate_up_proj", ".experts.down_proj")  # The ends of their names in Transformers.


@dataclass(frozen=True)
class ImageInputs:
    """The keyword arguments in which an engine's model takes one image, tile or video. The pixels travel separately."""

    modality: str  # "image" or "video"
    pixels_name: str  # The argument that takes the pixels.
    # Each of these arguments has one entry per item. An input of several items splits its tokens evenly among them.
    metadata: dict[str, list[Any]]
    mask_name: str | None = None  # The argument, if any, that takes an all-true mask [tiles, height, width].

    @property
    def item_count(self) -> int:
        return len(next(iter(self.metadata.values())))


@dataclass(frozen=True)
class EnginePrompt:
    """A prompt in the form that one engine's implementation of the model takes."""

    token_ids: list[int]  # The placeholders are expanded.
    images: list[ImageInputs]  # One for each of the prompt's vision inputs, in order.
    positions: list[list[int]] | None = None  # [3, tokens]. It is set if the engine cannot derive them from the rest.


@dataclass(frozen=True)
class EngineQuirks:
    """The ways in which one engine's implementation of a model differs from Transformers'."""

    renamed_prefixes: dict[str, str] = field(default_factory=dict)  # From Transformers' weight names to the engine's.
    transposed_weights: tuple[str, ...] = ()  # Weights whose names end so are taken with the last two axes swapped.
    splits_experts: bool = False  # If true, it takes a matrix for each expert, and not a layer's experts stacked.
    tower_path: str | None = None  # The vision tower within the engine's model. SGLang's server needs it.
    tower_width_multiple: int = 1  # The engine pads the tower's MLP width to a multiple of this.
    decoder_attributes: dict[str, Any] = field(default_factory=dict)  # SGLang's server sets these on the decoder.
    # If true, vLLM numbers the text after a video from the video's last time position, which the server corrects.
    shifts_text_after_video: bool = False

    def weight_name(self, name: str) -> str:
        """Returns the engine's name for a weight that has this name in Transformers."""
        for prefix, replacement in self.renamed_prefixes.items():
            if name.startswith(prefix):
                return replacement + name.removeprefix(prefix)
        return name
