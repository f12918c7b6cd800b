"""Sends metrics and samples to W&B, SwanLab and TensorBoard."""
