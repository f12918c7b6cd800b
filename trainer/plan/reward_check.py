"""Tries each reward on a few rows, with two made-up responses: one with the row's answer, and one without."""

import itertools
from dataclasses import dataclass
from typing import cast

from conf.errors import ConfigError, ResourceUnavailable, RunFailure
from trainer.data.dataset import Dataset
from trainer.data.errors import BadRow
from trainer.data.prompts import PromptEncoder
from trainer.job import total_steps
from trainer.layout.placement import runs_on_driver_packages
from trainer.plan.preflight import Preflight
from trainer.rewards.requests import run_settings, tokenized_group
from workers.batch import Group, Response
from workers.cluster.worker_process import WorkerProcess
from workers.object_ref import LocalRef
from workers.reward.messages import RewardResult, TokenizedGroup
from workers.reward.scorer import gpu_advice
from workers.reward.worker import RewardWorker

ROWS_PER_FILE, ROWS_SHOWN = 3, 3
NO_ANSWER = "I cannot tell."


@dataclass(frozen=True)
class RewardCheck:
    """One reward's results on the made-up responses."""

    label: str
    results: list[tuple[RewardResult, ...]]  # For each row that the reward applies to, one result per response.


def check_rewards(preflight: Preflight) -> list[RewardCheck]:
    """Runs each reward on the made-up responses, and returns the results.

    A reward that fails on every response is recorded as a problem, unless it only lacks something that the workers'
    machines may have.
    """
    checks, what = preflight.checks, "The rewards' scores"
    if not (preflight.rewards and preflight.rows and any(map(len, preflight.rows))):
        checks.unchecked[what] = "They need the rewards and some rows."
    elif preflight.config.reward.sees_devices:
        checks.unchecked[what] = "They are given accelerators."
    else:
        try:
            return _run_rewards(preflight)
        except (ConfigError, RunFailure) as error:
            _record_failure(preflight, what, str(error), isinstance(error, ResourceUnavailable))
    return []


def _record_failure(preflight: Preflight, what: str, problem: str, is_machine_specific: bool) -> None:
    """Records a reward's failure as a problem, or as not checked if it may not occur where the workers run."""
    if is_machine_specific and not (preflight.checks.strict and runs_on_driver_packages(preflight.config)):
        preflight.checks.unchecked[what] = problem
    else:
        preflight.checks.problems.append(problem)


def _run_rewards(preflight: Preflight) -> list[RewardCheck]:
    assert preflight.rows and preflight.encoder and preflight.rewards
    config, (training, validation) = preflight.config, preflight.rows
    groups = _made_up_groups(training if len(training) else validation, preflight.encoder)
    settings = run_settings(
        config, total_steps(config, len(training)), frozenset(training.columns | validation.columns)
    )
    worker = RewardWorker(
        cast(WorkerProcess, None), config.reward, settings, preflight.encoder.tokenizer.backend_tokenizer
    )
    try:
        scored = [group.results for group in worker.decode_and_score(groups)]
    finally:
        worker.close()
    reward_checks = []
    for number, spec in enumerate(preflight.rewards):
        by_row = (tuple(by_reward[number] for by_reward in group) for group in scored)
        applicable = [row for row in by_row if any(result != RewardResult() for result in row)]
        reward_checks.append(RewardCheck(spec.label, applicable))
        results = list(itertools.chain(*applicable))
        if results and all(result.failure for result in results):
            cause = results[0].message.strip().splitlines()[-1]
            problem = (
                f"The reward {spec.label} failed on all {len(results)} responses that were tried: {cause}. "
                f"It must give a score for any text.{gpu_advice(cause)}"
            )
            is_machine_specific = results[0].failure == "timeout" or _is_machine_specific(cause)
            _record_failure(preflight, f"The reward {spec.label}", problem, is_machine_specific)
    return reward_checks


def _is_machine_specific(cause: str) -> bool:
    """Returns whether an error may be specific to this machine, such as a missing module, file or network.

    It goes by the error's name, which is all that comes back from the reward's process.
    """
    name = cause.partition(":")[0]
    return any(word in name for word in ("Import", "ModuleNotFound", "FileNotFound", "Connect", "URLError", "Timeout"))


def _made_up_groups(rows: Dataset, encoder: PromptEncoder) -> list[TokenizedGroup]:
    """Builds groups of made-up responses for the first rows of every file, since rewards may be routed by source."""
    groups, start = [], 0
    for selection in rows.selections:
        for position in range(start, start + min(ROWS_PER_FILE, len(selection.indices))):
            row = rows[position]
            try:
                prompt = encoder.encode(row, LocalRef)
            except BadRow as problem:
                if rows.config.skip_bad_rows:
                    continue
                raise ConfigError(
                    f"{row.where}: {problem}. Fix or remove it, or set data.skip_bad_rows=true."
                ) from None
            texts = (f"<think>Let me see.</think> \\boxed{{{row.answer}}}", NO_ANSWER)
            tokens = (encoder.tokenizer.encode(text, add_special_tokens=False) for text in texts)
            responses = tuple(Response.sampled(ids, [0.0] * len(ids), stop_tokens=ids[-1:]) for ids in tokens)
            groups.append(tokenized_group(encoder, row, Group(prompt, responses), step=1))
        start += len(selection.indices)
    return groups
