#!/usr/bin/env bash
# Usage: tests/cpu_backends.sh COMMAND... Runs it with the real vLLM, SGLang and Megatron-Core usable on a CPU.
# They go into .venv/backends on first use, and only this script puts them on the path.
set -euo pipefail
[ $# -gt 0 ] || { echo "Usage: tests/cpu_backends.sh COMMAND..." >&2; exit 2; }
source "$(dirname "$0")/../scripts/venv.sh"
use_venv requirements-dev.txt

backends=(vllm==0.34.0 sglang==0.5.23 megatron-core==0.16.1)
shims="$ROOT/tests/cpu_shims" overlay="$ROOT/.venv/backends"
packages=$(cd "$ROOT/.venv" && echo lib/python*/site-packages)
wanted=$(cat - "$shims/requirements.txt" "$ROOT/requirements.txt" <<<"${backends[*]}" | cksum)

install() {
  python -m venv "$overlay" &&
    echo "$ROOT/.venv/$packages" >"$overlay/$packages/project.pth" &&
    # Their own pins conflict with each other, and name gigabytes of CUDA kernels.
    "$overlay/bin/pip" install --no-deps "${backends[@]}" &&
    "$overlay/bin/pip" install -r "$shims/requirements.txt" -c "$ROOT/requirements.txt"
}
if [ "$(cat "$overlay/.installed" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing ${backends[*]} into $overlay. This takes a few minutes." >&2
  (unset PYTHONPATH && install) >"$overlay.log" 2>&1 || { tail -n 30 "$overlay.log" >&2; exit 1; }
  echo "$wanted" >"$overlay/.installed"
fi

export PYTHONPATH="$shims:$overlay/$packages${PYTHONPATH:+:$PYTHONPATH}"
export VLLM_CACHE_ROOT="$overlay/cache/vllm" SGLANG_CACHE_DIR="$overlay/cache/sglang"
export SGLANG_USE_CPU_ENGINE=1 SGLANG_CUDA_COREDUMP_BEFORE_CRASH=0 SGLANG_PYSPY_DUMP_BEFORE_CRASH=0
unset PYTHONDONTWRITEBYTECODE
exec "$@"
