"""A job that teaches a text-only model to name the last word of a list, on a CPU."""
