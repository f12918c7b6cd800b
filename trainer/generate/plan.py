"""Runs the checks of a generation for `trainer.plan`, which starts and writes nothing."""

from pathlib import Path

from conf.commands import command
from conf.generate_settings import for_generation
from conf.schema import Config
from trainer.generate.check import check_rows
from trainer.generate.records import OutputRecords
from trainer.generate.weights import find_weights
from trainer.generate.work_folder import WorkFolder
from trainer.plan.check import job_of
from trainer.plan.preflight import Preflight


def plan_generation(config: Config, typed: set[str]) -> tuple[Preflight, list[str]]:
    """Returns the checks' results, and notes on what the job reads and writes."""
    config = for_generation(config, typed)
    assert config.data.output_path
    folder = WorkFolder(Path(config.data.output_path))
    config, weights = find_weights(config, typed)
    preflight = Preflight(config, strict=False)
    checks = preflight.checks
    if preflight.rows and preflight.rewards is not None and not checks.problems:
        checks.attempt("The rows", check_rows, job := job_of(preflight))
        checks.attempt("The output's columns", OutputRecords, job, folder.output)
    checks.attempt("The output", folder.refuse_others_files)
    checks.unchecked["The weights"] = "A plan does not open them."
    if folder.path.exists():
        checks.unchecked["Resuming"] = f"The command itself compares its settings with those in {folder.path}."
    source = f"the column {key}" if (key := config.generate.responses_key) else weights.label
    return preflight, [
        f"This is the plan for `{command('generate')}`, which loads no trainer.",
        f"The responses come from {source}, and go to {folder.output}.",
    ]
