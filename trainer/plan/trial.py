"""Tries each reward on a few rows, with two made-up responses: the row's own answer, and no answer."""

import itertools
from dataclasses import dataclass
from typing import cast

from conf.errors import Refusal, RunFailure, Unreachable
from trainer.data.dataset import Dataset
from trainer.data.errors import BadRow
from trainer.data.prompts import PromptEncoder
from trainer.placement import runs_on_driver_packages
from trainer.plan.survey import Survey, total_steps
from trainer.reward_requests import requests_for
from trainer.rewards import run_facts
from workers.batch import Group, Response
from workers.cluster.host import Host
from workers.cluster.shared import Local
from workers.reward.messages import Outcome, Request
from workers.reward.sandbox import gpu_advice
from workers.reward.worker import RewardWorker

ROWS_PER_FILE, ROWS_SHOWN = 3, 3
NO_ANSWER = "I cannot tell."


@dataclass(frozen=True)
class Trial:
    label: str
    outcomes: list[tuple[Outcome, ...]]  # By row that it applies to, then by response.


def try_rewards(survey: Survey) -> list[Trial]:
    """A reward that fails on every response is a problem, unless it lacks what the workers' machines may have."""
    findings, what = survey.findings, "The rewards' scores"
    if not (survey.rewards and survey.rows and any(map(len, survey.rows))):
        findings.unchecked[what] = "They need the rewards and some rows."
    elif survey.config.reward.sees_devices:
        findings.unchecked[what] = "They are given accelerators."
    else:
        try:
            return _trials(survey)
        except (Refusal, RunFailure) as error:
            _note(survey, what, str(error), isinstance(error, Unreachable))
    return []


def _note(survey: Survey, what: str, problem: str, is_of_this_machine: bool) -> None:
    if is_of_this_machine and not (survey.findings.strict and runs_on_driver_packages(survey.config)):
        survey.findings.unchecked[what] = problem
    else:
        survey.findings.problems.append(problem)


def _trials(survey: Survey) -> list[Trial]:
    assert survey.rows and survey.encoder and survey.rewards
    config, (training, validation) = survey.config, survey.rows
    groups = _requests(training if len(training) else validation, survey.encoder)
    facts = run_facts(config, total_steps(config, len(training)), frozenset(training.columns | validation.columns))
    worker = RewardWorker(cast(Host, None), config.reward, facts)
    try:
        scored = worker.score(groups)
    finally:
        worker.close()
    trials = []
    for number, spec in enumerate(survey.rewards):
        by_row = (tuple(of_all[number] for of_all in group) for group in scored)
        trials.append(Trial(spec.label, [row for row in by_row if any(own != Outcome() for own in row)]))
        if (outcomes := list(itertools.chain(*trials[-1].outcomes))) and all(own.failure for own in outcomes):
            cause = outcomes[0].message.strip().splitlines()[-1]
            problem = (
                f"The reward {spec.label} failed on all {len(outcomes)} responses that were tried: {cause}. "
                f"It must give a score for any text.{gpu_advice(cause)}"
            )
            is_local = outcomes[0].failure == "timeout" or _is_of_this_machine(cause)
            _note(survey, f"The reward {spec.label}", problem, is_local)
    return trials


def _is_of_this_machine(cause: str) -> bool:
    """The rewards run in another process, so only the error's name comes back."""
    name = cause.partition(":")[0]
    return any(word in name for word in ("Import", "ModuleNotFound", "FileNotFound", "Connect", "URLError", "Timeout"))


def _requests(rows: Dataset, encoder: PromptEncoder) -> list[list[Request]]:
    """Of each file, since rewards may be routed by source."""
    groups, start = [], 0
    for part in rows.parts:
        for position in range(start, start + min(ROWS_PER_FILE, len(part.indices))):
            row = rows[position]
            try:
                prompt = encoder.encode(row, Local)
            except BadRow as problem:
                if rows.config.skip_bad_rows:
                    continue
                raise Refusal(f"{row.where}: {problem}. Fix or remove it, or set data.skip_bad_rows=true.") from None
            texts = (f"<think>Let me see.</think> \\boxed{{{row.answer}}}", NO_ANSWER)
            tokens = (encoder.tokenizer.encode(text, add_special_tokens=False) for text in texts)
            responses = tuple(Response(ids, [0.0] * len(ids), [True] * len(ids)) for ids in tokens)
            groups.append(requests_for(encoder, row, Group(prompt, responses), step=1))
        start += len(part.indices)
    return groups
