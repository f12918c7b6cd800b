"""One adapter for each tracker's library."""
