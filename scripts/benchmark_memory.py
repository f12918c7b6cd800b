"""`python -m scripts.benchmark_memory [ARGS]` measures whether a long run's memory grows. ARGS are config overrides."""

import sys

from scripts.benchmarks.memory_growth import main

if __name__ == "__main__":
    main(sys.argv[1:])
