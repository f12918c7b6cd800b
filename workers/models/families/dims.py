"""A model's dimensions, in the same terms for every family."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class ExpertDims:
    """The experts of one MoE layer."""

    count: int
    per_token: int  # How many experts the router chooses for each token.
    intermediate_size: int  # The MLP width of one expert.
    shared_size: int = 0  # The MLP width of the expert that every token passes, if there is one.


@dataclass(frozen=True)
class DeltaNetDims:
    """The gated delta nets, which some layers have in place of attention."""

    layers: tuple[int, ...]  # The indices of those layers.
    key_heads: int
    value_heads: int  # A multiple of `key_heads`. Each has a state of [key dim, value dim].
    key_dim: int
    value_dim: int
    kernel_size: int  # Of the causal convolution over queries, keys and values.

    @property
    def channels(self) -> int:
        """The width of a token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def state_bytes(self, itemsize: int) -> int:
        """Returns the size of what one sequence keeps in all layers: fp32 states, and the convolution's inputs."""
        state = 4 * self.value_heads * self.key_dim * self.value_dim
        return len(self.layers) * (state + itemsize * self.kernel_size * self.channels)


@dataclass(frozen=True)
class DecoderDims:
    """The language model's dimensions."""

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int  # `heads * head_dim` may differ from `hidden_size`.
    intermediate_size: int  # The MLP width of a layer without experts.
    vocab_size: int
    context_length: int
    norm_eps: float
    has_qk_norm: bool
    experts: ExpertDims | None  # None for a dense model.
    delta_net: DeltaNetDims | None = None
    sliding_window: int = 0  # How many tokens a token sees in a windowed layer, itself included.
    windowed_layers: tuple[int, ...] = ()
    has_bidirectional_images: bool = False  # True if an image's tokens also see the later ones of the same image.

    @property
    def attention_layers(self) -> list[int]:
        """The indices of the layers that have keys and values."""
        return [layer for layer in range(self.layers) if not (self.delta_net and layer in self.delta_net.layers)]

    @property
    def quadratic_share(self) -> float:
        """The fraction of the layers whose work grows with the square of a sequence's length."""
        return (len(self.attention_layers) - len(self.windowed_layers)) / self.layers

    @property
    def windows(self) -> dict[int, int]:
        """The sliding window of each layer that has one, by the layer's index."""
        return dict.fromkeys(self.windowed_layers, self.sliding_window)


@dataclass(frozen=True)
class VisionDims:
    """The vision tower's dimensions."""

    layers: int
    hidden_size: int
    heads: int
    intermediate_size: int
    patch_size: int  # The side of a patch, in pixels.
    channels: int
    frames_per_patch: int = 1
    deepstack_features: int = 0  # How many of the first decoder layers get DeepStack features added.
    has_gated_mlp: bool = False
    has_rms_norm: bool = False  # If false, the blocks use LayerNorm.
    windowed_layers: int = 0  # How many blocks attend within windows, and not over the whole frame.
    window_size: int = 0  # The side of a window, in patches.
    tile_size: int | None = None  # The side of a full tile in pixels, if the processor cuts images into tiles.

    @classmethod
    def of_tiles(cls, vision: Any) -> Self:
        """Reads the Transformers config of a tower that takes square tiles, as SigLIP does."""
        return cls(
            layers=vision.num_hidden_layers,
            hidden_size=vision.hidden_size,
            heads=vision.num_attention_heads,
            intermediate_size=vision.intermediate_size,
            patch_size=vision.patch_size,
            channels=vision.num_channels,
            tile_size=vision.image_size,
        )

    @property
    def values_per_patch(self) -> int:
        return self.channels * self.frames_per_patch * self.patch_size**2
