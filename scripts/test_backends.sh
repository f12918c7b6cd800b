#!/usr/bin/env bash
# Usage: scripts/test_backends.sh [PYTEST ARGS]. Every test of the real vLLM, SGLang and Megatron-Core, on a CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
# The tests that share a running engine stay in one process.
OMP_NUM_THREADS=1 exec tests/cpu_backends.sh pytest -q -m backend -n 2 --dist loadgroup --durations=5 "$@"
