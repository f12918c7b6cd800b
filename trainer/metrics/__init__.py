"""Computes a step's metrics, throughput and FLOPs."""
