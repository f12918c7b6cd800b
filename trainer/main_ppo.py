"""`python -m trainer.main_ppo ARGS`: compose, check, launch."""

import sys
import traceback

from conf.errors import Refusal, RunFailure
from trainer.arguments import compose_runs


def main(arguments: list[str]) -> int:
    """Returns the exit status. A sweep goes on past a bad run and reports the first bad status."""
    try:
        runs = compose_runs(arguments)
    except Refusal as refusal:
        return _report(refusal)
    statuses = []
    for config in runs:
        from trainer.launch import launch  # Seconds of imports, which a refused command line skips.

        try:
            launch(config, in_sweep=len(runs) > 1)
        except (Refusal, RunFailure) as error:
            statuses.append(_report(error))
        except Exception:
            traceback.print_exc()
            statuses.append(1)
    return statuses[0] if statuses else 0


def _report(error: Refusal | RunFailure) -> int:
    refused = isinstance(error, Refusal)
    print(f"{'Refused' if refused else 'Failed'}: {error}", file=sys.stderr)
    return 2 if refused else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
