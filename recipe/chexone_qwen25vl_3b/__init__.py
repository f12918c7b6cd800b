"""The rewards of the chest X-ray recipe."""
