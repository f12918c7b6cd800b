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
# Tiny models gain nothing from a second thread.
export OMP_NUM_THREADS=1

if [ "$*" = all ]; then
  # The real backends are installed and tested beside the rest, so that the cores stay busy while a test waits.
  set -m # The job gets its own process group, so that all of it can be ended.
  scripts/test_backends.sh -m "backend and $tier" -n 0 </dev/null >.venv/backends-tests.log 2>&1 &
  backends=$!
  set +m
  trap 'kill -- "-$backends" 2>/dev/null || true' EXIT
fi

ruff check .
ruff format --check .
mypy
lint-imports --no-logo
status=0
pytest -q -m "$tier and not backend" -n 2 --dist loadgroup --durations=10 || status=$?

if [ "$*" = all ]; then
  echo "The tests of vLLM, SGLang and Megatron-Core:"
  wait "$backends" || status=$?
  cat .venv/backends-tests.log
fi
exit "$status"
