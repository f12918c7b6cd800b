"""The driver's record of a group while it is generated: what each response has so far, and what it needs next."""

import itertools
import math
import time
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from conf.episode_schema import MultiTurnConfig
from trainer.data.rows import Row
from trainer.episodes.calls import Answer, EpisodeInput, SampledTurn
from trainer.episodes.tokens import EMPTY_RESPONSE, with_inserted, with_sampled
from workers.batch import Group, Prompt, Response
from workers.object_ref import ObjectRef
from workers.rollout.engine import SamplingParams
from workers.rollout.requests import Request, RequestResult
from workers.turn import Failure, Turn

_ids = itertools.count()


@dataclass(eq=False)
class Episode:
    """One response in the making. Without an environment it has a single turn."""

    response: Response = EMPTY_RESPONSE
    is_done: bool = False
    allowance: float = math.inf  # The tokens that it may still sample in this step.
    versions: list[int] = field(default_factory=list)  # The versions of the weights that sampled it, oldest first.
    turn_start: int = 0  # The index of the present turn's first token.
    reset: Turn | None = None  # What its environment's reset gave.
    generation_s: float = 0.0  # How long the present turn has been with the engine.
    id: int = field(default_factory=_ids.__next__)  # Its environment is known by this.

    @property
    def can_run(self) -> bool:
        return not self.is_done and self.allowance > 0

    def past_turns(self) -> list[tuple[SampledTurn, Turn]]:
        """Returns the turns that an observation follows, as its environment got them, and what it answered."""
        response = self.response
        bounds = np.flatnonzero(np.diff(response.loss_mask, prepend=False, append=False)).reshape(-1, 2)
        return [
            (SampledTurn(response.token_ids[start:end].tolist(), number, turn.was_cut, is_last=False), turn)
            for number, ((start, end), turn) in enumerate(zip(bounds, response.turns, strict=False), 1)
        ]


@dataclass(eq=False)
class GroupProgress:
    """A prompt and its episodes. The methods take an episode's index in the group."""

    prompt: Prompt
    sampling: SamplingParams
    row: Row | None = None  # Only episodes with an environment need it.
    limits: MultiTurnConfig | None = None  # None for single replies.
    needs_reset: bool = False
    version: int = 0  # Of the weights that the engine has now.
    prompt_experts: Tensor | None = None
    episodes: list[Episode] = field(default_factory=list)
    source: ObjectRef[EpisodeInput] | None = None  # It is set when the first environment needs it.

    def __post_init__(self) -> None:
        self.prompt = replace(self.prompt, experts=None)
        self.episodes = self.episodes or [Episode() for _ in range(self.sampling.n)]
        self._requested_at: dict[int, float] = {}

    @property
    def is_complete(self) -> bool:
        return all(episode.is_done for episode in self.episodes)

    @property
    def group(self) -> Group:
        prompt = self.prompt if self.prompt_experts is None else replace(self.prompt, experts=self.prompt_experts)
        return Group(prompt, tuple(episode.response for episode in self.episodes))

    def allow(self, tokens: float) -> None:
        for episode in self.episodes:
            episode.allowance = tokens

    def request(self, index: int, request_id: int) -> Request:
        """Asks for the rest of the episode's turn, as far as its allowance goes.

        The seed is the same in each turn. An engine draws by the token's place in the tail, so no draw is used twice.
        """
        episode, sampling = self.episodes[index], self.sampling
        response, seed = episode.response, sampling.seed_for(self.prompt, index)
        limit, stops = int(min(self._left_in_turn(episode), episode.allowance)), () if sampling.ignore_eos else None
        if self.limits:
            self._requested_at[index] = time.perf_counter()
        tail = response.token_ids, response.images
        return Request(request_id, seed, limit, stops, *tail, bool(self.limits), episode.turn_start)

    def add_result(self, index: int, result: RequestResult) -> SampledTurn | None:
        """Appends the engine's tokens. Returns the turn if it is complete and the environment must answer it."""
        episode, sampled = self.episodes[index], result.response
        if not len(sampled):
            return None
        if self.prompt_experts is None:
            self.prompt_experts = result.prompt_experts
        episode.response = response = with_sampled(episode.response, sampled)
        episode.allowance -= len(sampled)
        if self.version not in episode.versions:
            episode.versions.append(self.version)
        if self.limits:
            episode.generation_s += time.perf_counter() - self._requested_at[index]
        if result.aborted or (sampled.truncated and not episode.allowance and self._left_in_turn(episode)):
            return None
        if not (limits := self.limits) or response.failure:
            episode.is_done = True
            return None
        number, room = len(response.turns) + 1, self._left(episode)
        token_ids, is_last = response.token_ids[episode.turn_start :].tolist(), number == limits.max_turns or not room
        return SampledTurn(token_ids, number, sampled.truncated, is_last, room)

    def add_answer(self, index: int, answer: Answer) -> None:
        """Records an environment's answer to a turn."""
        episode, observation = self.episodes[index], answer.observation
        response, turn = episode.response, replace(answer.turn, generation_s=episode.generation_s)
        if episode.reset and not response.turns:
            turn = replace(turn, prompt=episode.reset.observation)
        response = replace(response, turns=(*response.turns, turn), truncated=response.truncated or answer.is_too_long)
        episode.response = with_inserted(response, observation) if observation else response
        episode.turn_start, episode.generation_s, episode.is_done = len(episode.response), 0.0, not observation

    def add_reset(self, prompt: Prompt | None, answers: list[Answer]) -> None:
        """Takes the prompt that the environments gave. What only one of them gave starts that episode's tail."""
        self.prompt, self.needs_reset = replace(prompt, repeat=self.prompt.repeat) if prompt else self.prompt, False
        for episode, answer in zip(self.episodes, answers, strict=True):
            episode.reset, failure = answer.turn, answer.turn.failure
            if answer.observation and len(answer.observation) >= self._left(episode):
                problem = "Its reset leaves no room to answer. Raise data.max_prompt_length or max_response_length."
                failure = Failure("invalid", problem)
            if failure:
                episode.response = replace(episode.response, turns=(Turn("", failure=failure),))
            elif answer.observation:
                episode.response = with_inserted(episode.response, answer.observation)
                episode.turn_start = len(episode.response)

    def _left(self, episode: Episode) -> int:
        return self.sampling.tokens_after(self.prompt) - len(episode.response)

    def _left_in_turn(self, episode: Episode) -> int:
        # A failed reset still gets a token, since every response of a group must have one.
        limit = 1 if episode.response.failure else self.limits and self.limits.max_tokens_per_turn
        in_turn = len(episode.response) - episode.turn_start
        return min(self._left(episode), limit - in_turn) if limit else self._left(episode)
