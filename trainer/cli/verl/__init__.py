"""Reads a command that was written for one of verl's RL trainers. docs/from-verl.md has the rules."""
