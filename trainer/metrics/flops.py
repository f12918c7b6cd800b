"""Counts an update's floating-point operations: its matrix products and attention, without any recomputation."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from workers.batch import Group
from workers.models.families.base import Grid
from workers.models.families.dims import VisionDims
from workers.models.images import cached_parts
from workers.models.layouts import image_spans
from workers.models.loading.builder import VALUE_HEAD
from workers.models.loading.meta_model import MetaModel
from workers.models.packing import packed_length


@dataclass(frozen=True)
class MatrixSizes:
    """The number of elements in the matrices that one token is multiplied by, and in those of them that train."""

    used: float
    trained: float

    @classmethod
    def of(cls, modules: Iterable[nn.Module], active_expert_fraction: float = 1.0) -> "MatrixSizes":
        """Counts the elements of the modules' matrices, scaling expert weights by the fraction active per token."""
        sizes = [
            (weight.numel() * (active_expert_fraction if "experts" in name.split(".") else 1), weight.requires_grad)
            for module in modules
            for name, layer in module.named_modules()
            if not isinstance(layer, nn.Embedding | nn.Conv1d)  # A delta net's convolution is elementwise.
            for weight in layer.parameters(recurse=False)
            if weight.dim() > 1
        ]
        return cls(sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))

    def __sub__(self, other: "MatrixSizes") -> "MatrixSizes":
        return MatrixSizes(self.used - other.used, self.trained - other.trained)

    def flops(self, tokens: int, passes_gradient: bool) -> float:
        """Returns the FLOPs for so many tokens.

        The forward pass, the input's gradient and the weight's gradient each take two operations per element.
        """
        return 2 * tokens * (self.used * (1 + passes_gradient) + self.trained)


class FlopCount:
    """Computes the FLOPs of a model's updates from the shapes of their micro-batches."""

    def __init__(self, meta_model: MetaModel) -> None:
        model, family = meta_model.model, meta_model.builder.pretrained.family
        self.family, self.vision = family, family.vision
        decoder, experts = family.decoder, family.decoder.experts
        self.cached = cached_parts(model, family)
        self.language_trains = any(weight.requires_grad for weight in family.parts(model)["language"])
        blocks, layers = family.layers(model)
        tower, aligners = family.tower(model), family.aligners(model)
        self.blocks, self.aligner = MatrixSizes.of(blocks), MatrixSizes.of(aligners)
        inner = MatrixSizes.of(aligner for aligner in aligners if aligner in tower.modules())
        self.patch_embedding = MatrixSizes.of([tower]) - self.blocks - inner
        self.layers = MatrixSizes.of(layers, experts.per_token / experts.count if experts else 1)
        self.head = MatrixSizes.of([getattr(model, VALUE_HEAD, model.get_output_embeddings())])
        self.decoder = decoder
        self.layers_by_window = Counter(map(decoder.windows.get, decoder.attention_layers))

    def update_flops(self, micro_batches: Sequence[list[Group]], cache_misses: Iterable[Grid]) -> float:
        """Returns the FLOPs of one update over all ranks.

        `cache_misses` has an image's grid for each time that a rank did not find its frozen features in the cache.
        """
        frozen = sum(self._image_flops(grid, self.cached, trains=False) for grid in cache_misses)
        return frozen + sum(map(self._micro_batch_flops, micro_batches))

    def _micro_batch_flops(self, groups: list[Group]) -> float:
        uncached = [part for part in ("vision", "aligner") if part not in self.cached]
        images = [image.grid for group in groups for image in group.images]
        has_backward = self.language_trains or bool(uncached and images)
        labels = sum(response.sampled_tokens for group in groups for response in group.responses)
        return (
            sum(self._image_flops(grid, uncached, trains=True) for grid in images)
            + self.layers.flops(sum(map(packed_length, groups)), has_backward)
            + sum(self._token_mixing_flops(group, has_backward) for group in groups)
            + self.head.flops(labels, has_backward)
        )

    def _token_mixing_flops(self, group: Group, has_backward: bool) -> float:
        """Returns the FLOPs of the decoder's attention and of its delta rule."""
        decoder = self.decoder
        pairs = sum(layers * _decoder_pairs(group, window) for window, layers in self.layers_by_window.items())
        if decoder.has_bidirectional_images:
            later = sum(len(span) * (len(span) - 1) // 2 for span in image_spans(group))
            pairs += len(decoder.attention_layers) * later
        flops = _attention_flops(pairs, decoder.heads * decoder.head_dim, has_backward)
        if net := decoder.delta_net:
            # A token reads each state with its key, writes it, and reads it with its query. Chunks take more.
            states = len(net.layers) * net.value_heads * net.key_dim * net.value_dim
            flops += 6 * states * packed_length(group) * (3 if has_backward else 1)
        return flops

    def _image_flops(self, grid: Grid, parts: list[str], trains: bool) -> float:
        """Returns the FLOPs of one image in `parts`, which may have "vision" and "aligner"."""
        flops, patches = 0.0, math.prod(grid)
        if "vision" in parts:
            flops += self.patch_embedding.flops(patches, passes_gradient=False) + self.blocks.flops(patches, trains)
            flops += _attention_flops(_tower_pairs(grid, self.vision), self.vision.hidden_size, trains)
        if "aligner" in parts:
            flops += self.aligner.flops(self.family.tokens_in(grid), trains)
        return flops


def _attention_flops(pairs: int, width: int, has_backward: bool) -> float:
    """Returns attention's FLOPs: two products forward, for the scores and their weighted sum, and four backward."""
    return 4 * pairs * width * (3 if has_backward else 1)


def _decoder_pairs(group: Group, window: int | None) -> int:
    """Returns the number of causal query-key pairs in one decoder layer, for a group that shares its prompt."""

    def in_sequence(length: int) -> int:
        seen = min(length, window or length)
        return seen * (seen + 1) // 2 + (length - seen) * seen

    prompt, in_prompt = len(group.prompt), in_sequence(len(group.prompt))
    return in_prompt + sum(in_sequence(prompt + len(response) - 1) - in_prompt for response in group.responses)


def _tower_pairs(grid: Grid, vision: VisionDims) -> int:
    """Returns the number of query-key pairs in all of the tower's blocks. A patch sees its frame, or its window."""
    frames, height, width = grid
    pairs = (vision.layers - vision.windowed_layers) * (height * width) ** 2
    if vision.windowed_layers:
        side = vision.window_size
        in_windows = math.prod(length // side * side**2 + (length % side) ** 2 for length in (height, width))
        pairs += vision.windowed_layers * in_windows
    return frames * pairs
