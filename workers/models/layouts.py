"""Makes the layout of a packed sequence that suits a decoder and the kernels at hand."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from workers.batch import Group, Prompt
from workers.device import Device
from workers.models.attention.flash import FlashLayout, is_flash_usable
from workers.models.attention.packed import AttentionLayout, Mask, PackedLayout
from workers.models.delta_net.packed import PackedRecurrence
from workers.models.delta_net.rule import ChunkedRule, KernelRule, are_kernels_usable
from workers.models.families.dims import DecoderDims


@dataclass(frozen=True)
class LayoutMaker:
    """What a decoder's layouts must compute, and with which kernels."""

    decoder: DecoderDims
    uses_flash: bool = False
    uses_delta_kernels: bool = False

    @classmethod
    def checked(cls, decoder: DecoderDims, device: Device, allows_kernels: bool) -> Self:
        """Chooses the fast kernels that the device has, if they pass their checks."""
        if not allows_kernels:
            return cls(decoder)
        has_mask, net = bool(decoder.windows) or decoder.has_bidirectional_images, decoder.delta_net
        return cls(
            decoder,
            is_flash_usable(decoder.heads, decoder.kv_heads, decoder.head_dim, device, has_mask),
            net is not None and are_kernels_usable(net.key_heads, net.value_heads, net.key_dim, net.value_dim, device),
        )

    def __call__(self, groups: Sequence[Group]) -> AttentionLayout:
        """Returns the layout of the packed groups, on the host."""
        lengths = [(len(group.prompt), [len(response) - 1 for response in group.responses]) for group in groups]
        images = [image_spans(group.prompt) for group in groups] if self.decoder.has_bidirectional_images else []
        mask = Mask(self.decoder.windows, images)
        layout = FlashLayout.of(lengths, "cpu", mask) if self.uses_flash else PackedLayout.of(lengths, "cpu", mask)
        if not self.decoder.delta_net:
            return layout
        rule = KernelRule.of if self.uses_delta_kernels else ChunkedRule.of
        return replace(layout, recurrence=PackedRecurrence.of(lengths, self.decoder.delta_net.kernel_size, rule))


def image_spans(prompt: Prompt) -> list[range]:
    """Returns where each run of image tokens lies in the prompt."""
    is_image, lengths = (own.tolist() for own in prompt.image_mask.unique_consecutive(return_counts=True))
    spans = itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=0)))
    return list(itertools.compress(spans, is_image))
