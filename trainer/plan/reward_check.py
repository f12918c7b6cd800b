"""Tries each reward on a few rows, with two made-up responses: the row's own answer, and no answer."""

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
from workers.reward.sandbox import gpu_advice
from workers.reward.worker import RewardWorker

ROWS_PER_FILE, ROWS_SHOWN = 3, 3
NO_ANSWER = "I cannot tell."


@dataclass(frozen=True)
class RewardCheck:
    label: str
    outcomes: list[tuple[RewardResult, ...]]  # By row that it applies to, then by response.


def check_rewards(preflight: Preflight) -> list[RewardCheck]:
    """A reward that fails on every response is a problem, unless it lacks what the workers' machines may have."""
    checks, what = preflight.checks, "The rewards' scores"
    if not (preflight.rewards and preflight.rows and any(map(len, preflight.rows))):
        checks.unchecked[what] = "They need the rewards and some rows."
    elif preflight.config.reward.sees_devices:
        checks.unchecked[what] = "They are given accelerators."
    else:
        try:
            return _trials(preflight)
        except (ConfigError, RunFailure) as error:
            _note(preflight, what, str(error), isinstance(error, ResourceUnavailable))
    return []


def _note(preflight: Preflight, what: str, problem: str, is_of_this_machine: bool) -> None:
    if is_of_this_machine and not (preflight.checks.strict and runs_on_driver_packages(preflight.config)):
        preflight.checks.unchecked[what] = problem
    else:
        preflight.checks.problems.append(problem)


def _trials(preflight: Preflight) -> list[RewardCheck]:
    assert preflight.rows and preflight.encoder and preflight.rewards
    config, (training, validation) = preflight.config, preflight.rows
    groups = _requests(training if len(training) else validation, preflight.encoder)
    facts = run_settings(config, total_steps(config, len(training)), frozenset(training.columns | validation.columns))
    worker = RewardWorker(
        cast(WorkerProcess, None), config.reward, facts, preflight.encoder.tokenizer.backend_tokenizer
    )
    try:
        scored = [group.results for group in worker.decode_and_score(groups)]
    finally:
        worker.close()
    trials = []
    for number, spec in enumerate(preflight.rewards):
        by_row = (tuple(of_all[number] for of_all in group) for group in scored)
        trials.append(RewardCheck(spec.label, [row for row in by_row if any(own != RewardResult() for own in row)]))
        if (outcomes := list(itertools.chain(*trials[-1].outcomes))) and all(own.failure for own in outcomes):
            cause = outcomes[0].message.strip().splitlines()[-1]
            problem = (
                f"The reward {spec.label} failed on all {len(outcomes)} responses that were tried: {cause}. "
                f"It must give a score for any text.{gpu_advice(cause)}"
            )
            is_local = outcomes[0].failure == "timeout" or _is_of_this_machine(cause)
            _note(preflight, f"The reward {spec.label}", problem, is_local)
    return trials


def _is_of_this_machine(cause: str) -> bool:
    """The rewards run in another process, so only the error's name comes back."""
    name = cause.partition(":")[0]
    return any(word in name for word in ("Import", "ModuleNotFound", "FileNotFound", "Connect", "URLError", "Timeout"))


def _requests(rows: Dataset, encoder: PromptEncoder) -> list[TokenizedGroup]:
    """Of each file, since rewards may be routed by source."""
    groups, start = [], 0
    for part in rows.selections:
        for position in range(start, start + min(ROWS_PER_FILE, len(part.indices))):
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
        start += len(part.indices)
    return groups
