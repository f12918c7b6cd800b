"""The built-in PyTorch rollout engine."""
