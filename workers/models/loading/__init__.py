"""Reads pretrained models, and builds a role's model from one, with or without LoRA."""
