"""The training backends, and how a batch is split over ranks and micro-batches."""
