"""Makes the layout of a packed sequence that suits a decoder and the kernels at hand."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from workers.batch import Group
from workers.device import Device
from workers.models.attention.flash import FlashLayout, is_flash_usable
from workers.models.attention.packed import AttentionLayout, GroupLengths, Mask, PackedLayout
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
        images = list(map(image_spans, groups)) if self.decoder.has_bidirectional_images else []
        mask = Mask(self.decoder.windows, images)
        layout = FlashLayout.of(lengths, "cpu", mask) if self.uses_flash else PackedLayout.of(lengths, "cpu", mask)
        return replace(layout, recurrence=self.recurrence(lengths)) if self.decoder.delta_net else layout

    def recurrence(self, lengths: Sequence[GroupLengths]) -> PackedRecurrence:
        """Returns what the decoder's delta nets compute on packed groups of these lengths, on the host."""
        assert self.decoder.delta_net
        rule = KernelRule.of if self.uses_delta_kernels else ChunkedRule.of
        return PackedRecurrence.of(lengths, self.decoder.delta_net.kernel_size, rule)


def image_spans(group: Group) -> list[range]:
    """Returns where each run of image tokens lies in the packed group."""
    spans, start = true_spans(group.prompt.image_mask), len(group.prompt)
    for response in group.responses:
        spans += true_spans(torch.tensor(response.images.mask), start) if response.images else []
        start += len(response) - 1
    return spans


def true_spans(mask: Tensor, start: int = 0) -> list[range]:
    """Returns each run of true values in a bool mask, [tokens], whose first token has the index `start`."""
    is_true, lengths = (own.tolist() for own in mask.unique_consecutive(return_counts=True))
    spans = itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=start)))
    return list(itertools.compress(spans, is_true))
