"""A job that teaches SmolVLM to zoom in on a number that is too small to read, on a CPU."""
