#!/usr/bin/env bash
# Usage: scripts/install.sh ARGS. Installs what `scripts/train.sh ARGS` would, and trains nothing.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
use_venv_for_job "$@"
echo "Installed. To use it: source ${PATH%%:*}/activate"
