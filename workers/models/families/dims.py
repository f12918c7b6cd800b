"""A model's dimensions, in the same terms for every family."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertDims:
    """The experts of one MoE layer."""

    count: int
    per_token: int  # How many experts the router chooses for each token.
    intermediate_size: int  # The MLP width of one expert.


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

    @property
    def values_per_patch(self) -> int:
        return self.channels * self.frames_per_patch * self.patch_size**2
