"""Stores checkpoints, finds the one to resume from, and exports Hugging Face folders."""
