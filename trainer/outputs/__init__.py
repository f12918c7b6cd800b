"""Writes the run folder and the console output."""
