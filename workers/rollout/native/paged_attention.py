"""Attention of one new token a row over the paged cache: a portable form, and one for CUDA graphs."""

import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from workers.batch import Prompt
from workers.device import Device, upload_into
from workers.fast_paths import assert_close
from workers.models.attention.packed import AttentionLayout
from workers.models.delta_net.inputs import Recurrence
from workers.rollout.native.kv_cache import PAGE_SIZE, PagedCache
from workers.rollout.native.page_table import SHARED, PageTable, tile_rows
from workers.rollout.native.scheduler import Scheduler
from workers.rollout.native.sequences import GroupState, SequenceState
from workers.rollout.requests import Distribution, Request

# The limit on the relative error in norm. Rounding in bf16 gives under 0.01, and a wrong mask or weight far more.
MAX_MISMATCH = 0.03
_MANY_ROWS = 32  # A larger batch has kernels of its own.


class DecodeLayout(AttentionLayout, Protocol):
    """An `AttentionLayout` that stores each row's new key and value in the cache, and attends to the row's pages."""

    def load(self, table: PageTable) -> None:
        """Takes the page table of the next passes."""

    def begin_pass(self, index: Tensor) -> None:
        """Prepares the pass with this index, [1], among those of the table."""


class PortableLayout:
    """A `DecodeLayout` that needs only SDPA. It gathers each tile's tokens, and masks those of the other rows."""

    def __init__(
        self, cache: PagedCache, heads: int, windows: Mapping[int, int], recurrence: Recurrence | None = None
    ) -> None:
        self.cache, self.windows, self.recurrence = cache, windows, recurrence
        self.heads, self.kv_heads = heads, cache.layers[0].shape[2]

    def load(self, table: PageTable) -> None:
        passes, (first_rows, row_counts, first_entries, _) = len(table.slots), np.unique(table.tiles[:, :4], axis=0).T
        pages, owners, visible = table.entries.T
        # [entries, page size]: the first pass that sees each token
        seen_from = np.arange(1, PAGE_SIZE + 1) - visible[:, None]
        seen_from[(owners == SHARED)[:, None] & (seen_from > 0)] = passes
        entry, offset = np.nonzero(seen_from < passes)
        tile = np.searchsorted(first_entries, entry, side="right") - 1
        column = np.arange(len(entry)) - np.searchsorted(entry, first_entries[tile])

        def by_tile(per_token: np.ndarray, padding: int) -> np.ndarray:
            padded = np.full((len(first_rows), column.max() + 1), padding)  # [tiles, keys]
            padded[tile, column] = per_token
            return padded

        # [tiles, widest]. A narrower tile repeats its last row.
        rows = first_rows[:, None] + np.minimum(np.arange(row_counts.max()), row_counts[:, None] - 1)
        owner, first_pass = by_tile(owners[entry], SHARED)[:, None], by_tile(seen_from[entry, offset].clip(0), passes)
        reads = (owner == SHARED) | (owner == rows[:, :, None])  # [tiles, widest, keys]
        # Heads that share keys become further queries: [tiles, kv heads, widest, heads per kv head]
        queries = rows[:, None, :, None] * self.heads + np.arange(self.heads).reshape(self.kv_heads, 1, -1)
        arrays = (
            table.slots,
            by_tile(pages[entry] * PAGE_SIZE + offset, 0).ravel(),
            np.where(reads, first_pass[:, None].astype(np.int16), passes),
            queries.ravel(),
            np.unique(queries, return_index=True)[1],
        )
        on_device = (torch.from_numpy(array).to(self.cache.addresses.device) for array in arrays)
        self._all_slots, self._key_slots, self._first_pass, self._queries, self._outputs = on_device
        if self.windows:
            # [tiles, widest, keys]: how many tokens each key lies before the one that the first pass feeds
            ages = by_tile(visible[entry] - 1 - offset, 0)[:, None] + (owner == SHARED) * table.tiles[rows, 4:]
            self._ages = torch.from_numpy(ages).to(self._first_pass.device)

    def begin_pass(self, index: Tensor) -> None:
        self._slots = self._all_slots.index_select(0, index)[0]
        self._biases = {}  # By window.
        for window in {None, *self.windows.values()}:
            is_visible = self._first_pass <= index
            if window:
                is_visible &= self._ages + index < window
            bias = torch.where(is_visible, 0.0, -math.inf).to(self.cache.layers[0].dtype)
            self._biases[window] = (
                bias[:, None, :, None].expand(-1, -1, -1, self.heads // self.kv_heads, -1).flatten(2, 3)
            )

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.cache.write(layer, self._slots, key, value)
        bias = self._biases[self.windows.get(layer)]
        tiles, dim = len(bias), query.shape[2]
        states = self.cache.layers[layer].index_select(0, self._key_slots).view(tiles, -1, 2, self.kv_heads, dim)
        keys, values = states.permute(2, 0, 3, 1, 4).unbind()
        queries = query.reshape(-1, dim).index_select(0, self._queries).view(tiles, self.kv_heads, -1, dim)
        attended = scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
        return attended.reshape(-1, dim).index_select(0, self._outputs).view(query.shape)


class KernelLayout:
    """A `DecodeLayout` whose kernels read the table, the pass's index and the cache's address from fixed memory.

    A CUDA graph of it therefore serves every batch of the same size. Rows past the table's end attend to nothing.
    """

    def __init__(
        self,
        cache: PagedCache,
        max_rows: int,
        max_passes: int,
        max_entries: int,
        windows: Mapping[int, int],
        recurrence: Recurrence | None = None,
    ) -> None:
        self.cache, self.windows, self.recurrence = cache, windows, recurrence
        device = cache.addresses.device
        self.tiles = torch.zeros(max_rows, 5, dtype=torch.long, device=device)
        self.slots = torch.zeros(max_passes, max_rows, dtype=torch.long, device=device)
        self.entries = torch.zeros(max_entries, 3, dtype=torch.long, device=device)

    def load(self, table: PageTable) -> None:
        if len(table.entries) > len(self.entries):  # The caller must notice, and capture its graphs again.
            self.entries = self.entries.new_zeros(2 * len(table.entries), 3)
        unused = len(self.tiles) - len(table.tiles)
        upload_into(self.tiles, np.pad(table.tiles, ((0, unused), (0, 0))))
        upload_into(self.slots, np.pad(table.slots, ((0, 0), (0, unused)), constant_values=-1))
        upload_into(self.entries, table.entries)

    def begin_pass(self, index: Tensor) -> None:
        self._index, self._slots = index, self.slots.index_select(0, index)[0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        table = self._slots, self.tiles, self.entries, self._index
        return paged_attention(
            query, key, value, self.cache.addresses, layer, *table, scale, self.windows.get(layer, 0)
        )


@torch.library.custom_op("lookonce::paged_attention", mutates_args=(), device_types="cuda")
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addresses: Tensor,
    layer: int,
    slots: Tensor,
    tiles: Tensor,
    entries: Tensor,
    index: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Runs the kernels as one operator, so that dispatch modes see them. A `window` of 0 is none."""
    from workers.rollout.native import kernels  # Only a GPU's PyTorch comes with Triton.

    return kernels.attend(query, key, value, addresses, layer, slots, tiles, entries, index, scale, window)


paged_attention.register_fake(lambda query, *_: query.new_empty(query.shape))


def check_against_portable(heads: int, kv_heads: int, dim: int, device: Device, has_windows: bool = False) -> None:
    """Raises if the kernels differ from the portable layout in fp32, on batches that cross pages and tiles."""
    for padding in (1, _MANY_ROWS):
        for window in (0, 4) if has_windows else (0,):
            _check_batch(heads, kv_heads, dim, device, padding, window)


def _check_batch(heads: int, kv_heads: int, dim: int, device: Device, padding: int, window: int) -> None:
    passes, widest, generator = 3, tile_rows(heads, kv_heads), torch.Generator().manual_seed(0)
    shapes = [(2 * PAGE_SIZE + 9, [1, PAGE_SIZE - 1, 2 * PAGE_SIZE + 5]), (1, [2]), (7, [3] * (widest + 1))]
    rows = sum(len(lengths) for _, lengths in shapes)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device.kind, device.compute_dtype)

    cache, exact = (PagedCache(1, kv_heads, dim, 4 * rows, own) for own in (device, Device(device.kind, torch.float32)))
    scheduler = Scheduler(cache, rows)
    for prompt_length, lengths in shapes:
        ids = torch.zeros(prompt_length, dtype=torch.long)
        sequences = [SequenceState(Request(0, (), passes), (), [0] * length) for length in lengths]
        scheduler.waiting.append(GroupState(Prompt(0, ids, ids.bool(), ids[None], ()), Distribution(), sequences))
    scheduler.schedule(passes)
    table = PageTable.of(scheduler.running, passes, widest)
    exact.layers[0] = cache.layers[0].copy_(random(*cache.layers[0].shape)).to(torch.float32, copy=True)
    windows = {0: window} if window else {}
    kernel = KernelLayout(cache, rows + padding, passes, len(table.entries), windows)
    portable = PortableLayout(exact, heads, windows)
    kernel.load(table)
    portable.load(table)
    for index in torch.arange(passes, device=device.kind).split(1):
        kernel.begin_pass(index)
        portable.begin_pass(index)
        query, key, value = random(rows + padding, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], dim=1)
        expected = portable.attend(0, query[:rows].float(), key[:rows].float(), value[:rows].float(), dim**-0.5)
        assert_close(kernel.attend(0, query, key, value, dim**-0.5)[:rows], expected, MAX_MISMATCH)
