"""The benchmarks behind `scripts/benchmark.py`, `scripts.benchmark_async` and `scripts.benchmark_memory`."""
