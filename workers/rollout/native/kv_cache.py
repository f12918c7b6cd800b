"""The native engine's paged KV cache, and the attention layout that fills it during a prefill."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workers.device import Device, upload_into
from workers.models.attention.packed import LayoutWrapper
from workers.models.delta_net.inputs import Recurrence

PAGE_SIZE = 64  # Tokens.
GROWTH = 1.25


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def slots_in(pages: Sequence[int], tokens: int) -> np.ndarray:
    """Returns where the first `tokens` tokens of these pages lie in a layer's cache."""
    return (np.array(pages, np.int64)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[:tokens]


class PagedCache:
    """Hands out pages of keys and values. Its memory grows as pages are taken, and stops at `limit` pages if it can."""

    def __init__(
        self, layers: int, kv_heads: int, dim: int, limit: int, device: Device, without_keys: Container[int] = ()
    ) -> None:
        """The layers in `without_keys` get no memory."""
        self.limit = limit
        self.size = 0  # The number of pages that have memory.
        self._with_keys = [layer for layer in range(layers) if layer not in without_keys]
        self._empty = torch.empty(0, 2, kv_heads, dim, dtype=device.compute_dtype, device=device.kind)
        self.layers = [self._empty] * layers  # Per layer: [slots, 2, kv heads, dim]
        # Kernels find each layer's memory here, so a CUDA graph stays valid when the cache grows or is freed.
        self.addresses = torch.zeros(layers, dtype=torch.long, device=device.kind)
        self._free: list[int] = []

    @property
    def available(self) -> int:
        """The number of pages that can still be taken within the limit. It is negative beyond the limit."""
        return self.limit - self.size + len(self._free)

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            self._grow(max(self.size + count - len(self._free), min(self.limit, math.ceil(GROWTH * self.size))))
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        """Frees the pages, and empties the list."""
        self._free += pages
        pages.clear()

    def clear(self) -> None:
        """Frees all memory. No page may be in use."""
        self.layers, self._free, self.size = [self._empty] * len(self.layers), [], 0

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Stores keys and values, each [tokens, kv heads, dim], at `slots`, [tokens]."""
        self.layers[layer].index_copy_(0, slots, torch.stack([key, value], dim=1))

    def _grow(self, size: int) -> None:
        # The new pages hold zeros, since attention multiplies masked values by 0, and a NaN would spread.
        added = self._empty.new_zeros(()).expand((size - self.size) * PAGE_SIZE, *self._empty.shape[1:])
        self._free += reversed(range(self.size, size))
        self.size = size
        for layer in self._with_keys:  # One at a time, so that only one layer is ever held twice.
            self.layers[layer] = torch.cat([self.layers[layer], added])
        upload_into(self.addresses, np.array([states.data_ptr() for states in self.layers]))


@dataclass(frozen=True)
class PrefillLayout(LayoutWrapper):
    """An `AttentionLayout` that also stores the keys and values of some packed tokens in the cache."""

    cache: PagedCache
    tokens: Tensor  # [stored tokens]: their indices in the packed sequence
    slots: Tensor  # [stored tokens]
    storing: Recurrence | None  # It does the same for the states of gated delta nets.

    @property
    def recurrence(self) -> Recurrence | None:
        return self.storing

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.cache.write(layer, self.slots, key.index_select(0, self.tokens), value.index_select(0, self.tokens))
        return self.inner.attend(layer, query, key, value, scale)
