"""A job that teaches SmolVLM a picture task on a CPU."""
