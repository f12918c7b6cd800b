"""Tries each reward on a few rows, with a right and a wrong reply, and records what fails."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import cast

from conf.errors import ConfigError, ResourceUnavailable, RunFailure
from trainer.data.dataset import Dataset
from trainer.data.errors import BadRow
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from trainer.job import total_steps
from trainer.layout.placement import runs_on_driver_packages
from trainer.plan.preflight import Preflight
from trainer.plan.reward_model import without_model
from trainer.plan.reward_trials import RewardTrials, RowKind
from trainer.rewards.requests import run_settings
from workers.batch import Prompt
from workers.cluster.worker_process import WorkerProcess
from workers.object_ref import LocalRef
from workers.reward.builtin import BUILT_IN, ENVIRONMENT_REWARD, UNKNOWN_SOURCE
from workers.reward.registry import RewardSpec
from workers.reward.sandbox import Sandbox
from workers.reward.scorer import gpu_advice
from workers.reward.worker import RewardWorker

log = logging.getLogger(__name__)

ROWS_PER_FILE = 3
MAX_SOURCES = 100  # Of the training rows, and of the validation rows.
_A_DAY_S = 86_400.0
_MISSING_VALUE_ERRORS = ("KeyError", "IndexError", "TypeError", "AttributeError", "ZeroDivisionError")


def check_rewards(preflight: Preflight) -> list[RowKind]:
    """Runs each reward on made-up replies, and returns the trials by kind of row.

    A reward that fails on every response is recorded as a problem, unless it only lacks something that the workers'
    machines may have.
    """
    if not preflight.config.generates or (preflight.config.data.output_path and preflight.rewards == []):
        return []
    checks, what = preflight.checks, "The rewards' scores"
    needs_rows = "They need the rewards, some rows, and the model's tokenizer to read those."
    if not preflight.rewards:
        checks.unchecked[what] = needs_rows
    elif preflight.config.reward.sees_devices:
        checks.unchecked[what] = "They are given accelerators."
    else:
        try:
            if preflight.rows and any(map(len, preflight.rows)):
                return _run_rewards(preflight)
            checks.unchecked[what] = needs_rows
            if any(spec.path or spec.name not in BUILT_IN for spec in preflight.rewards):
                Sandbox(preflight.config.reward, settings=None).close()  # This checks the imports and the signatures.
        except (ConfigError, RunFailure) as error:
            record_failure(preflight, what, str(error), isinstance(error, ResourceUnavailable))
    return []


def scores_by_source(specs: list[RewardSpec]) -> bool:
    """Returns whether one of the rewards is the built-in `data_source`, which knows only some sources."""
    return any((spec.path, spec.name) == (None, "data_source") for spec in specs)


def record_failure(preflight: Preflight, what: str, problem: str, may_work_elsewhere: bool) -> None:
    """Records a trial's failure as a problem, or as not checked if it may not occur where the workers run."""
    if may_work_elsewhere and not (preflight.checks.strict and runs_on_driver_packages(preflight.config)):
        preflight.checks.unchecked[what] = problem
    else:
        preflight.checks.problems.append(problem)


def _run_rewards(preflight: Preflight) -> list[RowKind]:
    assert preflight.rows and preflight.encoder and preflight.rewards
    config, encoder, (training, validation) = preflight.config, preflight.encoder, preflight.rows
    reward, specs = without_model(config.reward, preflight.rewards)
    for label in (spec.label for spec in preflight.rewards if spec not in specs):
        preflight.checks.unchecked[f"The reward {label}"] = "It may need the reward model, which only a run starts."
    if not specs:
        return []
    columns = frozenset(training.columns | validation.columns)
    settings = run_settings(config, total_steps(config, len(training)), columns, encoder.control_token_ids)
    if reward.timeout_s is None and config.trainer.executor != "inline":
        reward = replace(reward, timeout_s=_A_DAY_S)  # With a time limit, the driver does not import the rewards.
    worker = RewardWorker(cast(WorkerProcess, None), reward, settings, encoder.tokenizer.backend_tokenizer)
    trials = RewardTrials(worker, specs, encoder)
    rows = list(_first_rows(training if len(training) and not config.algorithm.sft.enable else validation))
    if scores_by_source(specs):
        rows += _rows_of_other_sources(preflight.rows, {row.data_source for row in rows})
    try:
        for row, prompt in with_prompts(rows, encoder):
            trials.add(row, prompt)
    finally:
        worker.close()
    kinds = list(trials.kinds.values())
    all_trials = [trial for kind in kinds for trial in kind.all_trials]
    for spec in specs:
        results = [result for trial in all_trials for result in trial.results.get(spec.label, ())]
        # A source without a scorer would otherwise train on the fallback score beside the other sources.
        unknown_sources = [result.message for result in results if UNKNOWN_SOURCE in result.message]
        if unknown_sources:
            preflight.checks.problems.append(unknown_sources[0][unknown_sources[0].rindex(UNKNOWN_SOURCE) :].strip())
        elif results and all(result.failure for result in results):
            cause = results[0].message.strip().splitlines()[-1]
            problem = (
                f"The reward {spec.label} failed on all {len(results)} responses that were tried: {cause}. "
                f"It must give a score for any text.{gpu_advice(cause)}"
            )
            may_work_elsewhere = results[0].failure == "timeout" or is_machine_specific(cause)
            if preflight.environment and cause.startswith(_MISSING_VALUE_ERRORS):
                log.warning("%s It may only lack what the environment or a tool adds to a real episode.", problem)
            else:
                record_failure(preflight, f"The reward {spec.label}", problem, may_work_elsewhere)
    has_all_rewards = specs == preflight.rewards and all(spec.label != ENVIRONMENT_REWARD for spec in specs)
    for warning in itertools.chain(*(kind.warnings(has_all_rewards) for kind in kinds)):
        log.warning("%s", warning)
    return kinds


def is_machine_specific(cause: str) -> bool:
    """Returns whether an error may be specific to this machine, such as a missing module, file or network.

    It goes by the error's name, which is all that comes back from the code's process.
    """
    name = cause.partition(":")[0]
    return any(word in name for word in ("Import", "ModuleNotFound", "FileNotFound", "Connect", "URLError", "Timeout"))


def _first_rows(rows: Dataset) -> Iterator[Row]:
    """Yields the first rows of every file, since rewards may be routed by source."""
    start = 0
    for selection in rows.selections:
        yield from (rows[start + offset] for offset in range(min(ROWS_PER_FILE, len(selection.indices))))
        start += len(selection.indices)


def _rows_of_other_sources(datasets: Iterable[Dataset], tried: set[str]) -> list[Row]:
    """Returns one row of each data source that is not among those tried."""
    rows = (row for dataset in datasets for row in itertools.islice(dataset.first_rows_of_sources(), MAX_SOURCES))
    return list({row.data_source: row for row in rows if row.data_source not in tried}.values())


def with_prompts(rows: list[Row], encoder: PromptEncoder) -> Iterator[tuple[Row, Prompt]]:
    for row in rows:
        try:
            yield row, encoder.encode(row, LocalRef)
        except BadRow as problem:
            if not encoder.config.skip_bad_rows:
                raise ConfigError(
                    f"{row.where}: {problem}. Fix or remove it, or set data.skip_bad_rows=true."
                ) from None
