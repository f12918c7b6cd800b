"""Loads reward functions, and runs them in reward workers."""
