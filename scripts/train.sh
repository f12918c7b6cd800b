#!/usr/bin/env bash
# Usage: scripts/train.sh ARGS. Installs what the job needs into .venv, then runs `python -m trainer.main_ppo ARGS`.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
use_venv_for_job "$@"
exec python -m trainer.main_ppo "$@"
