"""`python -m scripts.benchmark_async` compares asynchronous with synchronous steps."""

from scripts.benchmarks.async_rollout import main

if __name__ == "__main__":
    main()
