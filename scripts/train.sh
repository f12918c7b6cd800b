#!/usr/bin/env bash
# Usage: scripts/train.sh ARGS. Installs what the job needs into .venv, then runs `lookonce train ARGS`.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
use_venv_for_job "$@"
# Messages name the command by its path, since the caller's PATH may lack it.
LOOKONCE_COMMAND=$(printf %q "$(command -v lookonce)") exec lookonce train "$@"
