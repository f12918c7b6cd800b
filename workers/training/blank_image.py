"""Gives the vision tower a gradient of zero on a rank that has no image, so that the rank joins its collectives."""

from dataclasses import replace

from workers.batch import VisionInput
from workers.models.images import ImageEmbedder
from workers.models.packing import DecoderInput
from workers.object_ref import LocalRef


def with_an_image(inputs: DecoderInput, embedder: ImageEmbedder) -> DecoderInput:
    """Adds a blank image, none of whose tokens is used, unless there is an image or the vision side is all frozen."""
    if inputs.images or "aligner" in embedder.cached_parts:
        return inputs
    piece = embedder.family.blank()
    blank = VisionInput("blank", piece.grid, LocalRef(piece.pixels.numpy()))
    return replace(inputs, images=(blank,), image_tokens=range(0))
