#!/usr/bin/env bash
# Usage: scripts/test.sh [all]. Lint, types and the quick tests; `all` adds the slow tier.
set -euo pipefail
case "$*" in
  "") tier="not slow" ;;
  all) tier="" ;;
  *) echo "Usage: scripts/test.sh [all]" >&2; exit 2 ;;
esac
source "$(dirname "$0")/venv.sh"
use_venv requirements-dev.txt
cd "$ROOT"
ruff check .
ruff format --check .
mypy
lint-imports
pytest -q -m "$tier" --durations=10
