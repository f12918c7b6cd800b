"""The driver's handles on a reward model: one that scores with a scalar head, and one that is served."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

import numpy as np
from tokenizers import Tokenizer

from conf.reward_model_schema import REWARD_MODEL
from trainer.experience import Rollout, samples_of
from trainer.job import Job
from trainer.layout.reward_model import reward_model_spec, serving_job
from trainer.layout.specs import micro_batch_limits
from trainer.roles.model_group import ModelWorkerGroup
from workers.batch import Group, Response
from workers.cluster.group import Pending, T, WorkerGroup, WorkerLauncher
from workers.reward.messages import RewardResult, ScoredGroup, ServedModel, TokenizedGroup
from workers.reward.registry import RewardSpec
from workers.reward_model.chat import ChatEncoder
from workers.reward_model.grouped import GroupedRewardWorker
from workers.reward_model.served import ServedRewardWorker
from workers.reward_model.text import Chats, TextRewardWorker

Launch = Callable[..., WorkerGroup[Any]]  # Takes a role, its worker's class and that one's arguments.
Scores = Pending[list[ScoredGroup]]
# Starts scoring rollouts, which it is also given in the reward workers' form. There is one result for each response.
Scorer = Callable[[list[Rollout], list[TokenizedGroup]], Pending[list[RewardResult]]]


class RewardModelGroup(Protocol):
    def submit(self, rollouts: Sequence[Rollout], groups: list[TokenizedGroup], call: Callable[[], Scores]) -> Scores:
        """Starts the reward functions with `call`, and does the reward model's part in scoring the same groups."""


@dataclass(frozen=True)
class ScalarHeadGroup:
    """Scores responses with a scalar-head model, in the place that the reward workers leave empty for it."""

    scorer: Scorer
    rewards: list[RewardSpec]
    is_colocated: bool

    @classmethod
    def start(cls, job: Job, launch: Launch, executor: WorkerLauncher) -> "ScalarHeadGroup":
        model, section = job.reward_model, job.config.reward.reward_model
        assert model and model.chat
        spec, limit = reward_model_spec(job.config), micro_batch_limits(job.config)[REWARD_MODEL]
        tokenizer = job.encoder.tokenizer.backend_tokenizer
        if model.grouped:
            ranks = ModelWorkerGroup(launch(REWARD_MODEL, GroupedRewardWorker, spec), spec, executor, limit, limit)
            scorer = functools.partial(_score_on_group_path, ranks, model.chat, tokenizer)
        else:
            copies = launch(REWARD_MODEL, TextRewardWorker, spec, limit, section.max_length, tokenizer)
            scorer = functools.partial(_score_as_text, copies)
        return cls(scorer, job.rewards, not section.enable_resource_pool)

    def submit(self, rollouts: Sequence[Rollout], groups: list[TokenizedGroup], call: Callable[[], Scores]) -> Scores:
        place = [spec.label for spec in self.rewards].index(REWARD_MODEL)
        routed = [number for number, group in enumerate(groups) if self.rewards[place].applies_to(group.problem)]
        from_functions = call()
        from_model = self.scorer([rollouts[number] for number in routed], [groups[number] for number in routed])
        if self.is_colocated:  # The step goes on to call the same ranks.
            from_model = _finished(from_model)

        def wait() -> list[ScoredGroup]:
            scored, results = from_functions(), map(_checked, from_model())
            for number in routed:
                merged = [[*others[:place], next(results), *others[place + 1 :]] for others in scored[number].results]
                scored[number] = scored[number]._replace(results=merged)
            return scored

        return wait


def _score_on_group_path(
    ranks: ModelWorkerGroup, chat: ChatEncoder, tokenizer: Tokenizer, rollouts: list[Rollout], _: list[TokenizedGroup]
) -> Pending[list[RewardResult]]:
    """Scores the responses' texts after the actor's own prompts.

    The texts are tokenized again, because a reward model has only ever read canonical tokens, and must give the score
    that it gives any chat with this text.
    """
    texts = tokenizer.decode_batch([sample.response.token_ids.tolist() for sample in samples_of(rollouts)])
    # A value model gives the value before each token. So one more token, which is never an input, gets the last one's.
    replies = (Response.sampled([*ids, 0], np.zeros(len(ids) + 1), ()) for ids in chat.encode_replies(texts))
    pending = ranks.submit_infer([Group(item.prompt, tuple(islice(replies, len(item.samples)))) for item in rollouts])
    return lambda: [RewardResult(float(values[0, -1])) for values in pending().outputs]


def _score_as_text(
    copies: WorkerGroup[TextRewardWorker], _: list[Rollout], groups: list[TokenizedGroup]
) -> Pending[list[RewardResult]]:
    chats = [Chats(group.problem.messages, group.problem.prefill, group.response_ids) for group in groups]
    return copies.scatter(TextRewardWorker.score, chats)


class ServedGroup:
    """Keeps a served model awake for as long as the reward functions call it."""

    def __init__(self, job: Job, launch: Launch) -> None:
        """Starts the servers, and waits until they answer."""
        config = job.config
        assert job.reward_model
        self.serving = serving_job(config, job.reward_model, job.longest_prompt)
        spec, server = reward_model_spec(config), config.reward.reward_model.rollout
        self.workers = launch(REWARD_MODEL, ServedRewardWorker, spec, server, self.serving)
        self.model = ServedModel(self.workers.broadcast(ServedRewardWorker.address)[0], spec.config.path)

    def submit(self, rollouts: Sequence[Rollout], groups: list[TokenizedGroup], call: Callable[[], Scores]) -> Scores:
        self.workers.broadcast(ServedRewardWorker.wake_up)
        pending = call()

        def wait() -> list[ScoredGroup]:
            scored = pending()
            self.workers.broadcast(ServedRewardWorker.check_alive)
            return scored

        # The next role to use the devices puts the server to sleep, so by then every call must have ended.
        return _finished(wait) if self.serving.sleeps else wait

    def close(self) -> None:
        self.workers.broadcast(ServedRewardWorker.close)


def _checked(result: RewardResult) -> RewardResult:
    """Turns a score that is not finite into a failure. No fallback applies, since a head's scale is arbitrary."""
    if result.value is not None and not math.isfinite(result.value):
        result = RewardResult(failure="invalid", message=f"The reward model gave {result.value}.")
    return replace(result, has_fallback=False) if result.failure else result


def _finished(pending: Pending[T]) -> Pending[T]:
    """Waits for a call now, and returns a function that gives its result."""
    result = pending()
    return lambda: result
