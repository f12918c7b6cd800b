"""`python -m trainer.plan ARGS` prints what `trainer.main_ppo ARGS` would do, and checks that it can run.

With `data.output_path`, it does so for `trainer.generate ARGS`.
"""

import contextlib
import gc
import logging
import sys
from collections.abc import Iterator
from dataclasses import replace
from logging.handlers import BufferingHandler

from conf.architectures import architecture_of
from conf.errors import ConfigError
from conf.generate_settings import has_generation_keys, refuse_sweep
from conf.schema import Config
from trainer.cli.cold_start import before_cold_start, pending_cold_start
from trainer.cli.compose import compose_command
from trainer.cli.help import exit_if_help_is_wanted
from trainer.cli.verl.command import Command, read_command


def main(arguments: list[str]) -> int:
    """Prints the plan of each run, and returns the exit status: 2 if any run is refused, and otherwise 0."""
    exit_if_help_is_wanted("plan", arguments)
    notes = []
    try:
        command = read_command(arguments)
        runs = compose_command(command, defer_conflicts=True)
        if any(map(has_generation_keys, runs)):
            refuse_sweep(runs)
        if runs and _are_meant_for_gpus(runs, command.arguments):
            notes = ["There is no accelerator here, so this plan is for device=gpu. Type device=npu or cpu for those."]
            runs = compose_command(replace(command, arguments=[*command.arguments, "device=gpu"]), True)
    except ConfigError as error:
        return _print_error(error)
    statuses = [0]
    for number, config in enumerate(runs):
        if len(runs) > 1:
            print(f"\n==== Run {number} ====\n")
        try:
            _plan_stages(config, notes, command)
        except ConfigError as error:
            statuses.append(_print_error(error))
    return max(statuses)


def _are_meant_for_gpus(runs: list[Config], arguments: list[str]) -> bool:
    """Returns whether to plan for GPUs although this machine has none.

    That is so when no device was typed and every model has a published architecture: a job with billions of parameters
    is planned on a laptop in order to run elsewhere.
    """
    keys = {word.lstrip("+").partition("=")[0] for word in arguments if word != "device=auto"}
    models = (config.actor_rollout_ref.model for config in runs)
    return (
        not keys & {"device", "trainer.device"}
        and all(config.trainer.device == "cpu" for config in runs)
        and all(architecture_of(model.path, model.architecture) for model in models)
    )


def _plan_stages(config: Config, notes: list[str], command: Command) -> None:
    """Plans the job, and before it any cold start that has yet to run."""
    if not has_generation_keys(config) and (sft := pending_cold_start(config)):
        print(f"==== The cold start, recipe={config.trainer.cold_start} ====\n")
        _plan(sft, notes, read_command([]))
        print("\n==== The job, with the model that the cold start begins with ====\n")
        config = before_cold_start(config, sft)
    _plan(config, notes, command)


def _plan(config: Config, notes: list[str], command: Command) -> None:
    # These imports take seconds, which an invalid command line should not wait for.
    from trainer.plan.episode_check import check_episodes
    from trainer.plan.preflight import Preflight
    from trainer.plan.report import report
    from trainer.plan.reward_check import check_rewards

    with _collected_warnings() as warnings:
        if has_generation_keys(config):
            from trainer.generate.plan import plan_generation

            preflight, own_notes = plan_generation(config, command.typed)
            notes = [*own_notes, *notes]
        else:
            preflight = Preflight(config, strict=False)
        reward_checks = check_rewards(preflight)
        episode_trials = check_episodes(preflight)
    if not config.data.output_path:
        preflight.checks.unchecked["The weights and the run folder"] = "A plan opens neither."
    if command.absent_config:
        preflight.checks.note("The named config, and all that it sets", command.absent_config)
    messages = [*command.warnings, *(record.getMessage() for record in warnings)]
    print(report(preflight, reward_checks, messages, notes, command, episode_trials), flush=True)
    preflight.checks.raise_if_failed()
    print("\nThe plan holds, as far as it was checked.")  # The summary at the top has scrolled away.


@contextlib.contextmanager
def _collected_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collects the records that the `trainer` logger emits inside the block."""
    handler, log = BufferingHandler(sys.maxsize), logging.getLogger("trainer")
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)


def _print_error(error: ConfigError) -> int:
    print(f"Refused: {error}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    # Imports are most of a plan's time, and the collector would walk their objects again and again.
    gc.set_threshold(1_000_000)
    status = main(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
