# Completes commands, groups, choices and keys after `lookonce`, the `python -m` forms and scripts/train.sh.
_lookonce() {
  local line=${COMP_LINE:0:COMP_POINT} ask words
  local word=${line##* }
  COMPREPLY=()
  read -ra words <<<"${line% *}"
  case ${1##*/}:$line in
    lookonce:*)
      if [ ${#words[@]} = 1 ]; then
        local name
        for name in train plan generate sft export report migrate; do
          if [[ $name == "$word"* ]]; then COMPREPLY+=("$name "); fi
        done
        return
      fi
      case ${words[1]} in
        train | plan | generate) ask=("$1" train) ;;
        *) return ;;
      esac
      ;;
    *-m\ trainer.main_ppo\ * | *-m\ trainer.plan\ * | *-m\ trainer.generate\ *) ask=("$1" -m trainer.main_ppo) ;;
    *train.sh\ *) ask=("$(dirname "$1")/../.venv/bin/lookonce" train) ;;
    *) return ;;
  esac
  read -ra COMPREPLY < <(COMP_LINE="lookonce $word" "${ask[@]}" -sc query=bash 2>/dev/null)
  # Bash replaces only what follows the last `=`.
  if [[ $word == *=* && $COMP_WORDBREAKS == *=* ]]; then COMPREPLY=("${COMPREPLY[@]#*=}"); fi
}
complete -o nospace -o default -F _lookonce lookonce python python3 train.sh
