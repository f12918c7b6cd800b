"""Starts worker processes and calls them, through Ray or inline."""
