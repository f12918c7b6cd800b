# Sourced by the other scripts. Sets ROOT, and defines the functions that install.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Usage: install_into VENV ITEM..., where an item is a requirements file or an extra. Puts VENV first on PATH.
# The items add up over the calls, and pip resolves all of them together, so a later call never undoes an earlier one.
install_into() {
  local venv=$1 items wanted item files=() extras=""
  shift
  items=$({ cat "$venv/.items" 2>/dev/null || true; printf '%s\n' "$@"; } | LC_ALL=C sort -u)
  wanted=$(cat - "$ROOT"/requirements*.txt "$ROOT/setup.py" <<<"$items" | cksum)
  if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$wanted" ]; then
    for item in $items; do
      case $item in
        *.txt) files+=(-r "$ROOT/$item") ;;
        *) extras+="${extras:+,}$item" ;;
      esac
    done
    echo "Installing ${items//$'\n'/, } into $venv. The first time takes a few minutes." >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    rm -f "$venv/.installed"
    if ! "$venv/bin/python" -m pip install ${files[@]+"${files[@]}"} -e "$ROOT${extras:+[$extras]}" \
      >"$venv/install.log" 2>&1; then
      tail -n 30 "$venv/install.log" >&2
      echo "The install failed; its whole output is in $venv/install.log." >&2
      return 1
    fi
    echo "$items" >"$venv/.items"
    echo "$wanted" >"$venv/.installed"
  fi
  export PATH="$venv/bin:$PATH"
}

# requirements-dev.txt includes requirements.txt. Naming both keeps a later job from running pip again.
use_venv() {
  install_into "$ROOT/.venv" requirements.txt "$1"
}

use_venv_for_job() {
  use_venv requirements.txt
  if nvidia-smi -L >/dev/null 2>&1 || [ -e /dev/nvidiactl ]; then
    add_extras "$@"
  fi
}

# For a job on GPUs, adds the engine and the trackers that it names, and Megatron if it uses that.
add_extras() {
  local extras
  extras=$(python -P "$ROOT/scripts/extras.py" "$@")
  case $extras in
    "") ;;
    # SGLang pins another PyTorch than requirements.txt, so its jobs run in an environment of their own.
    *sglang*) install_into "$ROOT/.venv/sglang" $extras ;;
    *) install_into "$ROOT/.venv" $extras ;;
  esac
}
