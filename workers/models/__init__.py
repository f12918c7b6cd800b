"""Runs a vision-language model on packed groups, and computes log-probs or values."""
