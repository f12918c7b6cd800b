"""Gated delta nets over packed groups, in which each response starts from its prompt's state."""
