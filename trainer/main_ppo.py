"""The training command, `python -m trainer.main_ppo ARGS`. It composes each run's config and launches the run."""

import signal
import sys
import traceback

from conf.errors import ConfigError, RunFailure
from conf.schema import Config
from trainer.cli.cold_start import pending_cold_start, refuse_before_cold_start
from trainer.cli.compose import compose_runs
from trainer.cli.exiting import exit_by_force_if_stuck
from trainer.cli.help import exit_if_help_is_wanted
from trainer.cli.sweep import RunResult, initial_results, sweep_table
from trainer.cli.verl.command import read_command
from trainer.watchdog.signals import Stopped
from workers.output import ignore_broken_pipes


def main(arguments: list[str]) -> int:
    """Trains, and returns the exit status. A sweep continues past a bad run and returns the first bad status."""
    exit_if_help_is_wanted("train", arguments)
    try:
        runs = compose_runs(arguments, defer_conflicts=True)
    except ConfigError as error:
        return _report(error)
    for warning in read_command(arguments).warnings:
        print(warning, file=sys.stderr)
    results = initial_results(runs)
    try:
        statuses = [_run(config, result, len(runs) > 1) for config, result in zip(runs, results, strict=True)]
    except (Stopped, KeyboardInterrupt) as error:
        stopped = error if isinstance(error, Stopped) else Stopped(signal.SIGINT)
        print(stopped, file=sys.stderr)
        return stopped.status
    finally:
        if len(runs) > 1:
            print(f"\n{sweep_table(results)}")
    return next(filter(None, statuses), 0)


def _run(config: Config, result: RunResult, in_sweep: bool) -> int:
    from trainer.run.launch import launch  # This import takes seconds, which a bad command line is spared.

    result.status, status = "interrupted", 0
    try:
        if sft := pending_cold_start(config):
            refuse_before_cold_start(config)
            print(f"First the cold start, recipe={config.trainer.cold_start}.")
            launch(sft)
        launch(config, in_sweep, result.set_folder)
    except (ConfigError, RunFailure) as error:
        status = _report(error)
    except Exception:
        traceback.print_exc()
        status = 1
    result.status = ("done", "failed", "refused")[status]
    return status


def _report(error: ConfigError | RunFailure) -> int:
    refused = isinstance(error, ConfigError)
    print(f"{'Refused' if refused else 'Failed'}: {error}", file=sys.stderr)
    return 2 if refused else 1


if __name__ == "__main__":
    ignore_broken_pipes()
    exit_by_force_if_stuck(main(sys.argv[1:]))
