"""The floating-point operations of an update: its matrix products and attention, without any recomputation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from workers.batch import Group
from workers.models.families.base import Grid
from workers.models.families.dims import VisionDims
from workers.models.images import cached_parts
from workers.models.loading.builder import VALUE_HEAD
from workers.models.loading.meta_model import MetaModel
from workers.models.packing import packed_length


@dataclass(frozen=True)
class Products:
    """The matrices that one token is multiplied by, in elements."""

    used: float
    trained: float

    @classmethod
    def of(cls, modules: Iterable[nn.Module], share_of_experts: float = 1.0) -> "Products":
        sizes = [
            (weight.numel() * (share_of_experts if "experts" in name.split(".") else 1), weight.requires_grad)
            for module in modules
            for name, layer in module.named_modules()
            if not isinstance(layer, nn.Embedding)
            for weight in layer.parameters(recurse=False)
            if weight.dim() > 1
        ]
        return cls(sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))

    def __sub__(self, other: "Products") -> "Products":
        return Products(self.used - other.used, self.trained - other.trained)

    def flops(self, tokens: int, passes_gradient: bool) -> float:
        """The forward, the input's gradient and the weight's each take a multiplication and an addition an element."""
        return 2 * tokens * (self.used * (1 + passes_gradient) + self.trained)


class FlopCount:
    def __init__(self, meta_model: MetaModel) -> None:
        model, family = meta_model.model, meta_model.builder.pretrained.family
        self.family, self.vision = family, family.vision
        decoder, experts = family.decoder, family.decoder.experts
        self.cached = cached_parts(model, family)
        self.language_trains = any(weight.requires_grad for weight in family.parts(model)["language"])
        blocks, layers = family.layers(model)
        tower, aligners = family.tower(model), family.aligners(model)
        self.blocks, self.aligner = Products.of(blocks), Products.of(aligners)
        inner = Products.of(aligner for aligner in aligners if aligner in tower.modules())
        self.patch_embedding = Products.of([tower]) - self.blocks - inner
        self.layers = Products.of(layers, experts.per_token / experts.count if experts else 1)
        self.head = Products.of([getattr(model, VALUE_HEAD, model.get_output_embeddings())])
        self.attention_width = decoder.layers * decoder.heads * decoder.head_dim

    def of_update(self, micro_batches: Sequence[list[Group]], cache_misses: Iterable[Grid]) -> float:
        """`encoded` has an image's grid for each time that a rank missed it in its cache of frozen features."""
        frozen = sum(self._image(grid, self.cached, trains=False) for grid in cache_misses)
        return frozen + sum(map(self._micro_batch, micro_batches))

    def _micro_batch(self, groups: list[Group]) -> float:
        live = [part for part in ("vision", "aligner") if part not in self.cached]
        images = [image.grid for group in groups for image in group.prompt.images]
        goes_back = self.language_trains or bool(live and images)
        labels = sum(len(response) for group in groups for response in group.responses)
        return (
            sum(self._image(grid, live, trains=True) for grid in images)
            + self.layers.flops(sum(map(packed_length, groups)), goes_back)
            + _attention(sum(map(_decoder_pairs, groups)), self.attention_width, goes_back)
            + self.head.flops(labels, goes_back)
        )

    def _image(self, grid: Grid, parts: list[str], trains: bool) -> float:
        flops, patches = 0.0, math.prod(grid)
        if "vision" in parts:
            flops += self.patch_embedding.flops(patches, passes_gradient=False) + self.blocks.flops(patches, trains)
            flops += _attention(_tower_pairs(grid, self.vision), self.vision.hidden_size, trains)
        if "aligner" in parts:
            flops += self.aligner.flops(self.family.tokens_in(grid), trains)
        return flops


def _attention(pairs: int, width: int, goes_back: bool) -> float:
    """Two products forward, for the scores and their weighted sum, and four backward."""
    return 4 * pairs * width * (3 if goes_back else 1)


def _decoder_pairs(group: Group) -> int:
    """Of a query and a key that it sees, in one layer."""
    prompt, fed = len(group.prompt), [len(response) - 1 for response in group.responses]
    return prompt * (prompt + 1) // 2 + sum(own * prompt + own * (own + 1) // 2 for own in fed)


def _tower_pairs(grid: Grid, vision: VisionDims) -> int:
    """In all blocks. A patch sees its frame, or in most of Qwen2.5-VL's blocks its window."""
    frames, height, width = grid
    pairs = (vision.layers - vision.windowed_layers) * (height * width) ** 2
    if vision.windowed_layers:
        side = vision.window_size
        in_windows = math.prod(length // side * side**2 + (length % side) ** 2 for length in (height, width))
        pairs += vision.windowed_layers * in_windows
    return frames * pairs
