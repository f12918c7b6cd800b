"""Chooses the rows of each training batch."""

import math

import numpy as np


class RowSampler:
    """An endless sequence of batches of row indices, which drops each epoch's last partial batch.

    Its only state is `batches_drawn`, which the caller advances.
    """

    def __init__(self, rows: int, batch_size: int, shuffle: bool, seed: int, block_size: int = 1) -> None:
        """Shuffling moves blocks of `block_size` consecutive rows."""
        self.block_size = block_size
        self.rows = rows
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.batches_per_epoch = rows // batch_size
        self.batches_drawn = 0

    @property
    def epoch(self) -> int:
        """The epoch of the last batch drawn, counted from 0."""
        return max(self.batches_drawn - 1, 0) // self.batches_per_epoch

    def position(self) -> tuple[int, int]:
        """Returns the next batch's epoch, and how many rows of that epoch have been drawn."""
        epoch, batch = divmod(self.batches_drawn, self.batches_per_epoch)
        return epoch, batch * self.batch_size

    def seek(self, epoch: int, rows_used: int) -> None:
        """Restores a saved position. If the batch size changed, it moves to the first batch that repeats no row."""
        batch = min(math.ceil(rows_used / self.batch_size), self.batches_per_epoch)
        self.batches_drawn = epoch * self.batches_per_epoch + batch

    def peek(self) -> list[int]:
        """Returns the next batch without advancing, so that the batch can be prefetched."""
        epoch, batch = divmod(self.batches_drawn, self.batches_per_epoch)
        order = np.arange(self.rows)
        if self.shuffle:
            size = min(self.block_size, self.rows)
            blocks = np.random.default_rng([self.seed, epoch]).permutation(math.ceil(self.rows / size))
            order = (blocks[:, None] * size + np.arange(size)).ravel()
            order = order[order < self.rows]
        return order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()
