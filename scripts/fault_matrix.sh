#!/usr/bin/env bash
# Usage: scripts/fault_matrix.sh [--ray] [-k "critic and frozen"]. Every role, fault and phase, with restarts off and on.
# The ranks are forked from one process that has done the imports; --ray starts Ray for each run, which takes hours.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
use_venv requirements-dev.txt
cd "$ROOT"
OMP_NUM_THREADS=1 exec pytest -v tests/trainer/watchdog/test_matrix.py "$@"
