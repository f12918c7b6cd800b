"""`python -m trainer.generate ARGS data.output_path=FILE` answers a job's rows. docs/generate.md describes it."""

import signal
import sys
import traceback

from conf.errors import ConfigError, RunFailure
from conf.generate_settings import for_generation, refuse_sweep
from trainer.cli.compose import compose_runs
from trainer.cli.exiting import exit_by_force_if_stuck
from trainer.cli.help import exit_if_help_is_wanted
from trainer.cli.verl.command import read_command
from trainer.watchdog.signals import Stopped
from workers.output import ignore_broken_pipes

_TO_RESUME = "To resume after the last finished batch, run the same command again."


def main(arguments: list[str]) -> int:
    """Generates, and returns the exit status."""
    exit_if_help_is_wanted("generate", arguments)
    try:
        _run(arguments)
    except ConfigError as error:
        print(f"Refused: {error}", file=sys.stderr)
        return 2
    except (RunFailure, OSError) as error:
        print(f"Failed: {error}", file=sys.stderr)
        return 1
    except (Stopped, KeyboardInterrupt) as error:
        status = error.status if isinstance(error, Stopped) else 128 + signal.SIGINT
        print(Stopped(status - 128, _TO_RESUME), file=sys.stderr)
        return status
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _run(arguments: list[str]) -> None:
    runs = compose_runs(arguments, defer_conflicts=True)
    refuse_sweep(runs)
    typed = read_command(arguments).typed
    for config in runs:
        config = for_generation(config, typed)
        from trainer.generate.launch import launch  # This import takes seconds, which a bad command line is spared.

        launch(config, typed)


if __name__ == "__main__":
    ignore_broken_pipes()
    exit_by_force_if_stuck(main(sys.argv[1:]))
