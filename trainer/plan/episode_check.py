"""Tries the environment or each tool on one row, as a run would call them, and records what fails."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import cast

from conf.episode_schema import KEY
from conf.errors import ConfigError, ResourceUnavailable
from trainer.data.agents import Agents
from trainer.data.dataset import Dataset
from trainer.data.images import image_size
from trainer.data.rows import Row
from trainer.episodes.calls import Answer, End, EpisodeInput, Reset, SampledTurn, Step
from trainer.episodes.worker import EnvironmentWorker
from trainer.job import prompt_stats
from trainer.plan.episode_memory import tail_image_tokens
from trainer.plan.made_up_calls import made_up_arguments, written_call
from trainer.plan.preflight import Preflight
from trainer.plan.prompt_preview import ROWS_SEARCHED, printable, quoted
from trainer.plan.reward_check import is_machine_specific, record_failure, with_prompts
from workers.batch import Prompt
from workers.cluster.worker_process import WorkerProcess
from workers.object_ref import LocalRef
from workers.reward.builtin import BUILT_IN, ENVIRONMENT_REWARD
from workers.turn import Failure

log = logging.getLogger(__name__)

MADE_UP_TURN = "Let me take a closer look."
_WHAT = "The environment's or the tools' answers"
_MAX_ROWS_SEARCHED = 1000  # Of each dataset, for rows that are episodes.
_USUAL_BOX_EXTENT = (1000, 1000)


@dataclass(frozen=True)
class EpisodeTrial:
    """A made-up first turn, and what answered it."""

    where: str  # Of the row.
    tool: str | None  # None for the turn without a call that an environment gets.
    written: str  # The call's arguments, or the turn's text.
    answer: Answer
    room: int  # The tokens that are left for an observation, if the model's turn is as short as this one.
    reset_length: int | None = None  # The prompt's tokens after a reset.

    @property
    def subject(self) -> str:
        return f"The tool {printable(self.tool)}" if self.tool else "The environment"


def check_episodes(preflight: Preflight) -> list[EpisodeTrial]:
    """Returns the trials, each of which is an episode of its own. A hang, a death or a wrong answer is a problem."""
    if not (preflight.environment and preflight.config.generates):
        return []
    encoder = preflight.encoder
    if not (preflight.rows and encoder and encoder.agents):
        preflight.checks.unchecked[_WHAT] = "They need some rows, and the model's tokenizer."
        return []
    datasets = preflight.rows[1:] if preflight.config.algorithm.sft.enable else preflight.rows
    try:
        if not (encoded := next(with_prompts(_best_rows(datasets, encoder.agents), encoder), None)):
            preflight.checks.unchecked[_WHAT] = "None of the first rows is an episode."
            return []
        trials = list(_run_trials(preflight, *encoded))
    except ConfigError as error:
        record_failure(preflight, _WHAT, str(error), isinstance(error, ResourceUnavailable))
        return []
    for trial in trials:
        if failure := trial.answer.turn.failure:
            _record_failed_turn(preflight, trial, failure)
    for warning in _warnings(preflight, trials):
        log.warning("%s", warning)
    return trials


def _best_rows(datasets: Sequence[Dataset], agents: Agents) -> list[Row]:
    """Returns the first rows that are episodes. Those that offer the most tools, and have an image, come first."""
    rows = (rows[position] for rows in datasets for position in range(min(len(rows), _MAX_ROWS_SEARCHED)))
    episodes = itertools.islice(filter(agents.is_episode, rows), ROWS_SEARCHED)
    return sorted(episodes, key=lambda row: (-len(agents.tool_names(row)), not row.images))


def _run_trials(preflight: Preflight, row: Row, prompt: Prompt) -> Iterator[EpisodeTrial]:
    config, encoder, environment = preflight.config, preflight.encoder, preflight.environment
    assert encoder and environment and preflight.rows
    rollout, tokenizer = config.actor_rollout_ref.rollout, encoder.tokenizer
    source = LocalRef(EpisodeInput(row, prompt.token_ids.tolist(), step=1))
    longest_prompt = prompt_stats(config, environment, *preflight.rows).longest
    process = cast(WorkerProcess, SimpleNamespace(share=LocalRef))
    with contextlib.closing(EnvironmentWorker(process, lambda: encoder, rollout.multi_turn, limit=1)) as worker:
        for episode, (tool, written, text) in enumerate(_made_up_turns(preflight, row)):
            shared, used = prompt, 0
            if environment.has_reset:
                shared, (reset,) = worker.start(Reset(source, [episode], longest_prompt)).result()
                if failure := reset.turn.failure:
                    problem = f"The environment's reset failed on {printable(row.where)}: {_cause(failure)}"
                    raise (ResourceUnavailable if _may_work_elsewhere(failure) else ConfigError)(problem)
                used = len(reset.observation)
            limit = config.data.max_response_length
            limit = min(limit, rollout.max_model_len - len(shared)) if rollout.max_model_len else limit
            stop = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
            token_ids = tokenizer.encode(text, add_special_tokens=False) + stop
            turn = SampledTurn(token_ids, 1, was_cut=not stop, is_last=rollout.multi_turn.max_turns == 1)
            answer = worker.start(Step(source, episode, turn)).result()
            worker.start(End(episode)).result()
            # An environment's turn may be as short as one token, while a call is as long as it is.
            room = limit - used - (len(token_ids) if tool else 1)
            yield EpisodeTrial(
                row.where, tool, written, answer, room, len(shared) + used if environment.has_reset else None
            )


def _made_up_turns(preflight: Preflight, row: Row) -> Iterator[tuple[str | None, str, str]]:
    """Yields the tool, what was made up, and the whole text of each turn to try."""
    encoder, turns = preflight.encoder, preflight.config.actor_rollout_ref.rollout.multi_turn
    assert encoder and encoder.agents
    if turns.environment:
        yield None, MADE_UP_TURN, MADE_UP_TURN
    extents = map(encoder.resizer.box_extent, map(image_size, row.images), row.options_of_images)
    extent = next(extents, _USUAL_BOX_EXTENT)
    for schema in encoder.agents.schemas if turns.max_turns != 1 else ():
        if (name := schema["function"]["name"]) in encoder.agents.tool_names(row):
            arguments = made_up_arguments(schema, extent)
            written = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
            yield name, written, written_call(name, arguments, turns.format)
        else:
            preflight.checks.unchecked[f"The tool {printable(name)}"] = "The row that was tried does not offer it."


def _record_failed_turn(preflight: Preflight, trial: EpisodeTrial, failure: Failure) -> None:
    given = f"the made-up {'arguments' if trial.tool else 'turn'} {quoted(trial.written)}"
    text = f"{trial.subject} failed on {printable(trial.where)}, given {given}: {_cause(failure)}"
    if failure.kind == "exception":  # It may suit what the model writes, which the plan cannot know.
        log.warning("%s An episode in which it raises is not trained on, and a run ends if most do.", text)
    else:
        preflight.checks.problems.append(text)


def _cause(failure: Failure) -> str:
    return printable(failure.message.strip().rpartition("\n")[2]).removesuffix(".") + "."


def _may_work_elsewhere(failure: Failure) -> bool:
    return failure.kind == "exception" and is_machine_specific(_cause(failure))


def _warnings(preflight: Preflight, trials: list[EpisodeTrial]) -> Iterator[str]:
    assert preflight.encoder
    config, rewards = preflight.config, preflight.rewards or []
    counted = tail_image_tokens(config, preflight.encoder.family, config.data.max_response_length, observations=1)
    for trial in trials:
        if not (observation := trial.answer.observation):
            continue
        if len(observation) >= trial.room:
            yield (
                f"{trial.subject} gave an observation of {len(observation)} tokens, and an episode has room for "
                f"{max(trial.room - 1, 0)} under data.max_response_length={config.data.max_response_length}"
                f"{' and max_model_len' * bool(config.actor_rollout_ref.rollout.max_model_len)}, so the model would "
                f"never see it. Raise that{', or lower data.max_pixels' * bool(observation.images)}."
            )
        elif (seen := int(observation.image_mask.sum())) > counted:
            yield (
                f"{trial.subject} gave {seen} image tokens in one observation, and the memory estimate counts "
                f"{counted}. The tower and the pixels may take more than it says."
            )
    is_unread = all(not spec.path and spec.name in BUILT_IN and spec.name != ENVIRONMENT_REWARD for spec in rewards)
    if rewards and is_unread and any(trial.answer.turn.reward is not None for trial in trials):
        yield (
            f"{KEY}.environment gives rewards that none of reward.functions reads, so they are not trained on. "
            f"To add them to the score, list {ENVIRONMENT_REWARD} there."
        )
