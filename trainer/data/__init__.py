"""Reads dataset files, and turns their rows into tokenized prompts with images."""
