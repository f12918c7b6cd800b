"""A run from start to end: launch, restarts, the loop over steps, validation and saving."""
