# Completes groups, choices and keys after `python -m trainer.main_ppo`, `python -m trainer.plan` and scripts/train.sh.
_lookonce() {
  local line=${COMP_LINE:0:COMP_POINT} python
  case $line in
    *-m\ trainer.main_ppo\ * | *-m\ trainer.plan\ *) python=$1 ;;
    *train.sh\ *) python=$(dirname "$1")/../.venv/bin/python ;;
    *) return ;;
  esac
  local word=${line##* }
  read -ra COMPREPLY < <(COMP_LINE="lookonce $word" "$python" -m trainer.main_ppo -sc query=bash 2>/dev/null)
  # Bash replaces only what follows the last `=`.
  if [[ $word == *=* && $COMP_WORDBREAKS == *=* ]]; then COMPREPLY=("${COMPREPLY[@]#*=}"); fi
}
complete -o nospace -o default -F _lookonce python python3 train.sh
