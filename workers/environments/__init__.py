"""Runs users' environments and tools in processes of their own. Nothing here imports PyTorch, so those fork quickly."""
