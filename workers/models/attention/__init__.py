"""Attention over packed groups, in which the responses share their prompt."""

from workers.models.attention.packed import AttentionLayout

__all__ = ["AttentionLayout"]
