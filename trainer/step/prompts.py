"""Draws batches of training prompts in order, and loads each one ahead of the step that needs it."""

from trainer.data.dataset import Dataset
from trainer.data.rows import Row
from trainer.data.sampler import RowSampler
from trainer.roles.data_loader import BatchFuture, DataLoader
from workers.batch import Prompt


class PromptPrefetcher:
    """Keeps the next batch on its way: it is read while the engine generates, and preprocessed during training."""

    def __init__(self, loader: DataLoader, rows: Dataset, sampler: RowSampler) -> None:
        self.loader = loader
        self.rows = rows
        self.sampler = sampler
        self._next: BatchFuture | None = None

    def draw(self, prefetch: bool) -> list[tuple[int, Row, Prompt]]:
        """Waits for the next batch, and returns each row's position, the row and its prompt.

        With `prefetch`, it starts reading the batch after it.
        """
        future = self._load_next()
        positions = dict(zip(future.locations, future.positions, strict=True))
        batch = [(positions[row.where], row, prompt) for row, prompt in zip(*future.result(), strict=True)]
        self.sampler.batches_drawn += 1
        self._next = None
        if prefetch:
            self._load_next()
        return batch

    def rewind(self, batches_drawn: int) -> None:
        """Goes back, so that the batches since then are drawn again."""
        self.sampler.batches_drawn, self._next = batches_drawn, None

    def start_preprocessing(self) -> None:
        """Hands a prefetched batch to the actor's ranks, which must have no call under way."""
        if self._next:
            self._next.start_preprocessing()

    def _load_next(self) -> BatchFuture:
        self._next = self._next or self.loader.submit(self.rows, self.sampler.peek())
        return self._next
