"""The sequences of one call of variable-length flash attention."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """The bounds of one kernel call's sequences. Sequence i of the queries attends to sequence i of the keys."""

    query_bounds: Tensor  # int32 [sequences + 1]
    key_bounds: Tensor
    longest_query: int
    longest_key: int
    is_causal: bool

    @classmethod
    def of(cls, queries: list[int], keys: list[int], is_causal: bool) -> Self:
        """Builds the bounds from the sequences' lengths."""
        query_bounds, key_bounds = (
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32) for lengths in (queries, keys)
        )
        return cls(query_bounds, key_bounds, max(queries), max(keys), is_causal)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The kernel's positional arguments after its tensors."""
        # With a longest query of 1, the kernel would take its decoding path, whose log-sum-exps have another layout.
        longest = max(2, self.longest_query), max(2, self.longest_key)
        return self.query_bounds, self.key_bounds, *longest, 0.0, self.is_causal
