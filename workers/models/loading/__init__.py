"""Reads pretrained checkpoints, and builds models from them, with or without LoRA."""
