"""A job that teaches SmolVLM to count circles in an image, on a CPU."""
