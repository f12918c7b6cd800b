"""Draws batches of training prompts in order, and loads each one ahead of the step that needs it."""

from trainer.data.dataset import Dataset
from trainer.data.sampler import RowSampler
from trainer.roles.data_loader import BatchFuture, DataLoader, PromptBatch


class PromptPrefetcher:
    """Keeps the next batch on its way: it is read while the engine generates, and preprocessed during training."""

    def __init__(self, loader: DataLoader, rows: Dataset, sampler: RowSampler) -> None:
        self.loader = loader
        self.rows = rows
        self.sampler = sampler
        self._next: BatchFuture | None = None

    def peek(self) -> PromptBatch:
        """Waits for the next batch, without drawing it."""
        return self._load_next().result()

    def draw(self, prefetch: bool) -> PromptBatch:
        """Waits for the next batch and draws it. With `prefetch`, it starts reading the one after it."""
        batch = self.peek()
        self.sampler.batches_drawn += 1
        self._next = None
        if prefetch:
            self._load_next()
        return batch

    def start_preprocessing(self) -> None:
        """Hands a prefetched batch to the actor's ranks, which must have no call under way."""
        if self._next:
            self._next.start_preprocessing()

    def _load_next(self) -> BatchFuture:
        self._next = self._next or self.loader.submit(self.rows, self.sampler.peek())
        return self._next
