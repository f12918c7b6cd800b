# Sourced by the other scripts. Sets ROOT, and defines `use_venv REQUIREMENTS`.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Makes .venv if needed, installs again when the requirements have changed, and puts it first on PATH.
use_venv() {
  local venv="$ROOT/.venv" wanted
  wanted=$(cat "$ROOT"/requirements*.txt "$ROOT/setup.py" | cksum)
  if [ "$(cat "$venv/.installed-$1" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing $1 into $venv. The first time takes a few minutes." >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    if ! "$venv/bin/python" -m pip install -r "$ROOT/$1" -e "$ROOT" >"$venv/install.log" 2>&1; then
      tail -n 30 "$venv/install.log" >&2
      echo "The install failed; its whole output is in $venv/install.log." >&2
      return 1
    fi
    echo "$wanted" >"$venv/.installed-$1"
  fi
  export PATH="$venv/bin:$PATH"
}
