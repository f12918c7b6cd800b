"""Which rows each step draws."""

import math

import numpy as np


class RowSampler:
    """Batches of row indices without end. Its whole state is `batches_drawn`."""

    def __init__(self, rows: int, batch_size: int, shuffle: bool, seed: int) -> None:
        self.rows = rows
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.batches_per_epoch = rows // batch_size
        self.batches_drawn = 0

    @property
    def epoch(self) -> int:
        """Of the last batch drawn, from 0."""
        return max(self.batches_drawn - 1, 0) // self.batches_per_epoch

    def position(self) -> tuple[int, int]:
        """The next batch's epoch, and the rows of that epoch that are used up."""
        epoch, batch = divmod(self.batches_drawn, self.batches_per_epoch)
        return epoch, batch * self.batch_size

    def seek(self, epoch: int, rows_used: int) -> None:
        """Under another batch size, it goes on at the first batch that repeats no row."""
        batch = min(math.ceil(rows_used / self.batch_size), self.batches_per_epoch)
        self.batches_drawn = epoch * self.batches_per_epoch + batch

    def upcoming(self) -> list[int]:
        """The next batch. Looking does not draw it, so it can be loaded ahead."""
        epoch, batch = divmod(self.batches_drawn, self.batches_per_epoch)
        order = (
            np.random.default_rng([self.seed, epoch]).permutation(self.rows) if self.shuffle else np.arange(self.rows)
        )
        return order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()
