#!/usr/bin/env bash
# Usage: scripts/train.sh ARGS. Makes .venv if needed, then runs `python -m trainer.main_ppo ARGS`.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
use_venv requirements.txt
exec python -m trainer.main_ppo "$@"
