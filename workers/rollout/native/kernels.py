"""The Triton kernels of paged attention. `PageTable` describes their tables.

Each tile's entries are split among as many programs as it has rows, or a multiple of that. The grid therefore depends
only on the number of rows. A second kernel merges the splits by their log-sum-exps.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.rollout.native.kv_cache import PAGE_SIZE
from workers.rollout.native.page_table import tile_rows

# With at most this many rows, one split for each would leave most of the GPU idle.
_FEW_ROWS, _SPLITS_PER_ROW_IF_FEW = 32, 4
_MIN_DOT_SIZE = 16


def attend(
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
    """Stores `key` and `value`, [rows, kv heads, dim], and returns the attention of `query`, [rows, heads, dim]."""
    (rows, heads, dim), kv_heads = query.shape, key.shape[1]
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1
    sizes = constants(rows, heads, kv_heads, dim, window)
    partial = query.new_empty((rows, sizes["MAX_SPLITS"], heads, dim), dtype=torch.float32)
    lse, output = partial.new_empty(partial.shape[:3]), query.new_empty(query.shape)

    def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
        kernel[grid](*arguments, **{name: sizes[name] for name in kernel.arg_names if name in sizes}, **options)

    launch(write_cache, (rows, kv_heads), addresses, layer, slots, key, value, *key.stride()[:2], *value.stride()[:2])
    launch(
        attend_to_split,
        (rows, kv_heads, sizes["SPLITS_PER_ROW"]),
        *(addresses, layer, tiles, entries, index, query, *query.stride()[:2], partial, lse, scale),
        **launch_options(sizes),
    )
    launch(merge_splits, (rows, heads), tiles, partial, lse, output)
    return output


def constants(rows: int, heads: int, kv_heads: int, dim: int, window: int = 0) -> dict[str, int]:
    """Returns the sizes that the kernels are compiled for."""
    widest, splits_per_row = tile_rows(heads, kv_heads), _SPLITS_PER_ROW_IF_FEW if rows <= _FEW_ROWS else 1
    return {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "PAGE": PAGE_SIZE,
        "WINDOW": window,
        "SPLITS_PER_ROW": splits_per_row,
        "MAX_SPLITS": triton.next_power_of_2(widest * splits_per_row),
        "BLOCK_QUERIES": max(_MIN_DOT_SIZE, triton.next_power_of_2(widest * heads // kv_heads)),
        "BLOCK_DIM": max(_MIN_DOT_SIZE, triton.next_power_of_2(dim)),
    }


def launch_options(sizes: dict[str, int]) -> dict[str, int]:
    """Returns the options with which `attend_to_split` keeps its sums in registers, and its pages in shared memory."""
    warps = 8 if sizes["BLOCK_QUERIES"] * sizes["BLOCK_DIM"] > 64 * 128 else 4
    return {"num_warps": warps, "num_stages": 3 if sizes["BLOCK_DIM"] <= 128 else 1}


@triton.jit(do_not_specialize=["layer"])
def write_cache(
    addresses: tl.tensor,
    layer: tl.tensor,
    slots: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_DIM)
    cache = tl.load(addresses + layer).to(tl.pointer_type(key.dtype.element_ty))
    slot = tl.load(slots + row)
    target, mask = cache + (slot * 2 * KV_HEADS + head) * DIM + dims, (dims < DIM) & (slot >= 0)
    tl.store(target, tl.load(key + row * key_row_stride + head * key_head_stride + dims, mask), mask)
    values = tl.load(value + row * value_row_stride + head * value_head_stride + dims, mask)
    tl.store(target + KV_HEADS * DIM, values, mask)


@triton.jit(do_not_specialize=["layer"])
def attend_to_split(
    addresses: tl.tensor,
    layer: tl.tensor,
    tiles: tl.tensor,
    entries: tl.tensor,
    index: tl.tensor,
    query: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLITS_PER_ROW: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    tile, kv_head = tiles + 5 * tl.program_id(0), tl.program_id(1)
    first_row, row_count, first_entry = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if row_count == 0:
        return
    split = (tl.program_id(0) - first_row) * SPLITS_PER_ROW + tl.program_id(2)
    # Without the hint, the compiler cannot know that the cache is aligned, and loads it one number at a time.
    cache = tl.multiple_of(tl.load(addresses + layer).to(tl.pointer_type(query.dtype.element_ty)), 16)
    pass_index, dims, offsets = tl.load(index), tl.arange(0, BLOCK_DIM), tl.arange(0, PAGE)

    numbers = tl.arange(0, BLOCK_QUERIES)
    rows = first_row + numbers // (HEADS // KV_HEADS)
    heads = kv_head * (HEADS // KV_HEADS) + numbers % (HEADS // KV_HEADS)
    is_query = rows < first_row + row_count
    query_mask = is_query[:, None] & (dims < DIM)[None, :]
    starts = rows * query_row_stride + heads * query_head_stride
    queries = tl.load(query + starts[:, None] + dims[None, :], query_mask, other=0.0)
    own_tokens = tl.load(tiles + 5 * rows + 4, is_query, other=0)

    largest = tl.full([BLOCK_QUERIES], -1e30, tl.float32)  # Finite, so that a query with no visible key gives no NaN.
    total, weighted = tl.zeros([BLOCK_QUERIES], tl.float32), tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    for entry in range(first_entry + split, first_entry + tl.load(tile + 3), row_count * SPLITS_PER_ROW):
        page, owner = tl.load(entries + 3 * entry), tl.load(entries + 3 * entry + 1)
        written = tl.load(entries + 3 * entry + 2) + tl.where(owner < 0, 0, pass_index)
        is_written = offsets < written
        if WINDOW:  # Keys that no row sees are not loaded.
            is_written &= written - offsets <= WINDOW
        keys = cache + (page * PAGE * 2 * KV_HEADS + kv_head) * DIM + (offsets[:, None] * 2 * KV_HEADS * DIM + dims)
        key_mask = is_written[:, None] & (dims < DIM)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(keys, key_mask, other=0.0))) * scale
        scores = tl.where(((owner < 0) | (owner == rows))[:, None] & is_written[None, :], scores, float("-inf"))
        if WINDOW:  # A row's own tokens lie between it and the prompt's.
            between = tl.where(owner < 0, own_tokens + pass_index, 0)
            scores = tl.where(between[:, None] + (written - offsets)[None, :] <= WINDOW, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        values = tl.load(keys + KV_HEADS * DIM, key_mask, other=0.0)
        weighted = weighted * decay[:, None] + tl.dot(weights.to(values.dtype), values)
        largest, total = new_largest, total * decay + tl.sum(weights, 1)

    total, places = tl.maximum(total, 1.0), (rows * MAX_SPLITS + split) * HEADS + heads  # It is 0, or at least 1.
    tl.store(partial + places[:, None] * DIM + dims[None, :], weighted / total[:, None], query_mask)
    tl.store(lse + places, largest + tl.log(total), is_query)


@triton.jit
def merge_splits(
    tiles: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS_PER_ROW: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row, head, splits, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_DIM)
    is_used, places = splits < tl.load(tiles + 5 * row + 1) * SPLITS_PER_ROW, (row * MAX_SPLITS + splits) * HEADS + head
    sums = tl.load(lse + places, is_used, other=-1e30)
    weights = tl.exp(sums - tl.max(sums, 0))
    parts = tl.load(partial + places[:, None] * DIM + dims[None, :], is_used[:, None] & (dims < DIM), other=0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (row * HEADS + head) * DIM + dims, merged.to(output.dtype.element_ty), dims < DIM)
