#!/usr/bin/env bash
# Usage: scripts/install.sh ARGS. Installs what `scripts/train.sh ARGS` would, and trains nothing.
# With device=gpu it needs no GPU, as on a login node or in an image's build.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
use_venv requirements.txt
add_extras "$@"
echo "Installed. To use it: source ${PATH%%:*}/activate"
