"""Checks and measures LookOnce on a GPU, stage by stage."""
