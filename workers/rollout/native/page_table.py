"""The page table, which tells attention what each row of a decode batch reads and writes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from workers.rollout.native.kv_cache import PAGE_SIZE
from workers.rollout.native.sequences import GroupState

SHARED = -1  # The owner of a prompt's pages.
# A tile's queries are scored against all its pages at once, so the work on masked pages grows with its rows.
MAX_TILE_ROWS = 16
MAX_TILE_QUERIES = 128


def tile_rows(heads: int, kv_heads: int) -> int:
    """Returns the most rows that a tile may have."""
    return max(1, min(MAX_TILE_ROWS, MAX_TILE_QUERIES // (heads // kv_heads)))


@dataclass(frozen=True)
class PageTable:
    """The pages of the running groups, for some decoding passes. Each sequence has a row.

    A tile is a run of rows of one group. Its entries are the prompt's pages and those of its rows, and attention reads
    each of them once for the whole tile.
    """

    # [rows, 5]: for each row, its tile's first row, number of rows, first entry and number of entries, and then how
    # many of its own tokens the first pass sees.
    tiles: np.ndarray
    # [entries, 3]: a page, the row that owns it or SHARED, and the number of tokens from its start on that the first
    # pass sees. In a row's own pages, each further pass sees one more.
    entries: np.ndarray
    slots: np.ndarray  # [passes, rows]: where each pass stores its keys and values

    @classmethod
    def of(cls, groups: Sequence[GroupState], passes: int, max_tile_rows: int) -> Self:
        runs: list[tuple[list[int], int, int]] = []  # Pages, their owner, and the tokens that the first pass sees.
        tiles: list[tuple[int, int, int, int]] = []
        entry_count = 0
        for group in groups:
            for start in range(0, len(group.sequences), max_tile_rows):
                members = group.sequences[start : start + max_tile_rows]
                own = [(member.pages, row, len(member.tokens)) for row, member in enumerate(members, len(tiles))]
                runs += [(group.pages, SHARED, group.shared_tokens), *own]
                size = len(group.pages) + sum(len(member.pages) for member in members)
                tiles += [(len(tiles), len(members), entry_count, size)] * len(members)
                entry_count += size

        page_lists, *columns = zip(*runs, strict=True)
        (owners, lengths), counts = np.array(columns), np.array(list(map(len, page_lists)))
        pages, firsts = np.fromiter(itertools.chain(*page_lists), np.int64), counts.cumsum() - counts
        tokens_before = (np.arange(len(pages)) - firsts.repeat(counts)) * PAGE_SIZE
        entries = np.stack([pages, owners.repeat(counts), lengths.repeat(counts) - tokens_before], axis=1)

        is_row = owners != SHARED
        # A row that has reached its limit has no further page, and nobody reads what it writes.
        indices = np.minimum(lengths[is_row] - 1 + np.arange(passes)[:, None], counts[is_row] * PAGE_SIZE - 1)
        slots = pages[firsts[is_row] + indices // PAGE_SIZE] * PAGE_SIZE + indices % PAGE_SIZE
        return cls(np.column_stack([tiles, lengths[is_row]]), entries, slots)
