"""Detects a dead or stalled worker, and names the cause."""
