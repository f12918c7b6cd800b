"""Applies formulas on padded tensors to unpadded responses, at a cost that follows the number of tokens.

The driver keeps one array for each response. It pads only a bucket of responses of similar length at a time.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

# One array of shape [tokens] for each response.
Ragged = Sequence[np.ndarray]

# Padded elements in a bucket. This bounds the formulas' temporaries, and keeps them in the CPU's cache.
BUCKET_SIZE = 2**17


def pad(arrays: Ragged) -> Tensor:
    """Returns the arrays as one tensor of [responses, longest], with zeros past each one's end."""
    padded = np.zeros((len(arrays), max(map(len, arrays))), arrays[0].dtype)
    for target, array in zip(padded, arrays, strict=True):
        target[: len(array)] = array
    return torch.from_numpy(padded)


def unpad(padded: Tensor, lengths: Sequence[int]) -> list[np.ndarray]:
    """Cuts [responses, longest] into one array for each response. They are copies, so the padding is freed."""
    return [values[:length].copy() for values, length in zip(padded.detach().numpy(), lengths, strict=True)]


def length_buckets(lengths: Sequence[int], responses_each: int = 1) -> Iterator[list[int]]:
    """Yields the indices of `lengths` in buckets, such that padding a bucket at most doubles it."""
    bucket: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if bucket:
            longest = lengths[bucket[0]]
            if 2 * lengths[index] < longest or (len(bucket) + 1) * responses_each * longest > BUCKET_SIZE:
                yield bucket
                bucket = []
        bucket.append(index)
    if bucket:
        yield bucket


def padded_buckets(*inputs: Ragged) -> Iterator[list[Tensor]]:
    """Yields the inputs as [responses, longest] tensors, one bucket of responses at a time and in no fixed order."""
    for bucket in length_buckets(list(map(len, inputs[0]))):
        yield [pad([arrays[index] for index in bucket]) for arrays in inputs]


def map_padded(formula: Callable[..., Tensor], *inputs: Ragged) -> list[np.ndarray]:
    """Applies a formula from [responses, longest] tensors to another, and returns its result for each response.

    The formula must treat each response independently, since it sees one bucket at a time.
    """
    lengths = list(map(len, inputs[0]))
    results: dict[int, np.ndarray] = {}
    for bucket, tensors in zip(length_buckets(lengths), padded_buckets(*inputs), strict=True):
        results.update(zip(bucket, unpad(formula(*tensors), [lengths[index] for index in bucket]), strict=True))
    return [results[index] for index in range(len(lengths))]
