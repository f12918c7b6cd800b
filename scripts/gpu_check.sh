#!/usr/bin/env bash
# Usage: scripts/gpu_check.sh [--cpu] [--out DIR] [--stages NAME...] [--pack FILE]. See docs/gpu-check.md.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
if [ -d "$ROOT/bundled_packages" ]; then
  python=${PYTHON:-python3} # An unpacked bundle installs nothing.
else
  use_venv requirements-dev.txt
  case " $* " in
    *" --cpu "* | *" --pack"* | *" --list "* | *" --help "* | *" -h "*) ;;
    # This adds vLLM and Megatron where there is a GPU. If it fails, their stages are reported as skipped.
    *) use_venv_for_job strategy=megatron || true ;;
  esac
  python=python
fi
PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}" exec "$python" -P -m scripts.gpu_check "$@"
