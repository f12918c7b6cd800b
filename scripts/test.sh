#!/usr/bin/env bash
# Usage: scripts/test.sh [all]. Lint, types and the quick tests; `all` adds the slow tier.
set -euo pipefail
case "$*" in
  "" | all) ;;
  *) echo "Usage: scripts/test.sh [all]" >&2; exit 2 ;;
esac
source "$(dirname "$0")/venv.sh"
use_venv requirements-dev.txt
cd "$ROOT"
ruff check .
ruff format --check .
mypy
lint-imports
# Tiny models gain nothing from a second thread, so two processes share the quick tests.
OMP_NUM_THREADS=1 pytest -q -m "not slow" -n 2
if [ "$*" = all ]; then
  pytest -q -m slow --durations=10
fi
