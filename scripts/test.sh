#!/usr/bin/env bash
# Usage: scripts/test.sh [all]. Lint, types and the quick tests; `all` adds the slow tier.
set -euo pipefail
case "$*" in
  "") tier="not slow and not exhaustive" ;;
  all) tier="not exhaustive" ;;
  *) echo "Usage: scripts/test.sh [all]" >&2; exit 2 ;;
esac
source "$(dirname "$0")/venv.sh"
use_venv requirements-dev.txt
cd "$ROOT"
ruff check .
ruff format --check .
mypy
lint-imports --no-logo
# Tiny models gain nothing from a second thread, so two processes share the inline tests.
OMP_NUM_THREADS=1 pytest -q -m "$tier and not backend" -n 2 --ignore tests/end_to_end
if [ "$*" = all ]; then
  pytest -q -m "$tier and not backend" tests/end_to_end --durations=5
  scripts/test_backends.sh -m "backend and $tier"
fi
