"""Generates and scores the responses to a job's rows, one batch at a time."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.errors import BadRow
from trainer.data.reply_text import repeated_prefill
from trainer.data.rows import Row
from trainer.experience import Reward, Rollout, samples_of
from trainer.generate.answers import Answers, conversation_of
from trainer.generate.check import given_responses
from trainer.job import Job
from trainer.metrics.validation import RowResult
from trainer.roles.data_loader import BatchFuture
from trainer.roles.generation import OnProgress
from trainer.roles.worker_groups import Roles
from trainer.step.episode_failures import EpisodeFailures
from trainer.step.sampling_params import training_sampling
from workers.batch import Group, Prompt, Response
from workers.turn import Turn

MAX_DONOR_DRAWS = 200


class _Scored(NamedTuple):
    position: int
    rollout: Rollout
    resets: Sequence[Turn | None]  # What each response's environment gave as its prompt, if it did.


class Answerer:
    """Holds one batch at a time, and reads the next meanwhile. A row's draws do not depend on its batch."""

    def __init__(self, job: Job, roles: Roles) -> None:
        self.roles, self.rows, self.encoder = roles, job.val_rows, job.encoder
        self.settings, self.has_rewards = job.config.generate, bool(job.rewards)
        self.sampling = training_sampling(job.config)
        self.batch_size = job.config.data.val_batch_size or job.config.data.train_batch_size
        self.repeats = np.concatenate([_repeats(selection.indices) for selection in self.rows.selections])
        self.failures = EpisodeFailures(min(self.batch_size, len(self.rows)))

    def batches(self, first: int, on_progress: Callable[[float], None]) -> Iterator[tuple[range, list[Answers]]]:
        """Yields each batch's positions from `first` on, with the answers to those of its rows that were not skipped.

        `on_progress` is told how many rows are done.
        """
        total, size = len(self.rows), self.batch_size
        spans = [range(start, min(start + size, total)) for start in range(first, total, size)]
        futures = (self.roles.loader.submit(self.rows, span) for span in spans)
        future, passes = next(futures, None), 2 if self.settings.drop_blind else 1

        def counting(span: range, number: int) -> OnProgress:
            return lambda done, groups: on_progress(span.start + len(span) * (number + done / max(groups, 1)) / passes)

        for span in spans:
            assert future
            loaded = self._loaded(future)
            if future := next(futures, None):
                future.start_preprocessing()
            answers = list(map(self._answers, self._answer(loaded, {}, counting(span, 0))))
            del loaded
            yield span, self._with_blind(answers, counting(span, 1)) if self.settings.drop_blind else answers

    def _loaded(self, future: BatchFuture) -> list[tuple[int, Row, Prompt]]:
        """Returns each row that was not skipped, with its position and its prompt."""
        places, loaded = zip(future.locations, future.positions, strict=True), []
        for row, prompt in zip(*future.result(), strict=True):
            position = next(position for where, position in places if where == row.where)
            loaded.append((position, row, replace(prompt, repeat=int(self.repeats[position]))))
        return loaded

    def _answer(
        self, loaded: list[tuple[int, Row, Prompt]], donors: Mapping[int, int], on_progress: OnProgress
    ) -> list[_Scored]:
        """Generates and scores. `donors` has the row whose pictures each prompt got, which its tools get too."""
        if not loaded:
            return []
        roles, rows = self.roles, [row for _, row, _ in loaded]
        scoring = roles.reward.start(rows, step=0) if self.has_rewards else None
        resets: list[Sequence[Turn | None]]
        if self.settings.responses_key:
            groups = [Group(prompt, self._given(row)) for _, row, prompt in loaded]
            resets = [[None] * self.sampling.n] * len(rows)
        else:
            roles.rollout.sync_weights()
            running = [
                roles.rollout.new_group(self._showing(row, donors.get(position)), prompt, self.sampling)
                for position, row, prompt in loaded
            ]
            groups = roles.rollout.start(running, scoring.add if scoring else lambda *_: None).wait(on_progress)
            resets = [[episode.reset for episode in group.episodes] for group in running]
        rollouts = list(map(Rollout.from_group, rows, groups))
        self.failures.check(rollouts)
        if scoring:
            scoring.submit(rollouts)()
            roles.reward.aggregator.take_shares()  # They would pile up.
        for sample in samples_of(rollouts):
            if not scoring:
                sample.text, sample.reward = self.encoder.decode(sample.response.token_ids.tolist()), Reward(0.0)
            elif sample.reward.failed:  # A fallback score says nothing about the response.
                sample.reward = replace(sample.reward, left_out=True)
        return list(map(_Scored, (position for position, _, _ in loaded), rollouts, resets))

    def _answers(self, scored: _Scored) -> Answers:
        row, responses = scored.rollout.row, [sample.response for sample in scored.rollout.samples]
        result = replace(RowResult.from_rollout(scored.rollout), answer=None)
        if not self.has_rewards:
            result = replace(result, values={})
        if key := self.settings.responses_key:
            result = replace(result, outputs=given_responses(row, key))
        truncated = [own.truncated or any(turn.was_cut for turn in own.turns) for own in responses]
        conversations = [
            None
            if response.failure or (response.turns and is_cut)
            else conversation_of(self.encoder, row, response, reset)
            for response, is_cut, reset in zip(responses, truncated, scored.resets, strict=True)
            if self.settings.writes_conversations
        ]
        return Answers(scored.position, result, truncated, [own.sampled_tokens for own in responses], conversations)

    def _with_blind(self, answers: list[Answers], on_progress: OnProgress) -> list[Answers]:
        """Answers the rows again with other rows' pictures and the same seeds, and adds those scores."""
        found = ((own.position, _find_donor(self.rows, own.position)) for own in answers)
        if not (donors := {position: donor for position, donor in found if donor is not None}):
            return answers
        loaded = self._loaded(self.roles.loader.submit(self.rows, list(donors), donors))
        blind = {
            own.position: replace(RowResult.from_rollout(own.rollout), answer=None)
            for own in self._answer(loaded, donors, on_progress)
        }
        return [replace(own, blind=blind.get(own.position)) for own in answers]

    def _showing(self, row: Row, donor: int | None) -> Row:
        if donor is None or not self.roles.environments:
            return row
        return replace(row, images=list(itertools.islice(itertools.cycle(self.rows[donor].images), len(row.images))))

    def _given(self, row: Row) -> tuple[Response, ...]:
        """Returns a row's own responses as if the model had sampled them. An earlier output says which were cut."""
        assert self.settings.responses_key
        texts, stop = given_responses(row, self.settings.responses_key), self.encoder.tokenizer.eos_token_id
        cut = row.columns.get(self.settings.responses_key.removesuffix("responses") + "truncated")
        if not (isinstance(cut, list) and len(cut) == len(texts)):
            # Unlike an earlier output's, these may be whole replies, which start with what the prompt already holds.
            prefill, cut = self.encoder.prefill(row), [False] * len(texts)
            texts = [text[repeated_prefill(text, prefill) :] for text in texts]
        responses = []
        for text, is_cut in zip(texts, cut, strict=True):
            tokens = self.encoder.encode_text(text) + [stop] * (not is_cut)
            responses.append(Response.sampled(tokens, np.zeros(len(tokens)), [stop]))
        return tuple(responses)


def _repeats(indices: np.ndarray) -> np.ndarray:
    """Returns how often each index has come before, as it does when `#N` repeats a file."""
    order, repeats = np.argsort(indices, kind="stable"), np.zeros(len(indices), np.int32)
    repeats[order] = np.arange(len(indices)) - np.searchsorted(indices[order], indices[order])
    return repeats


def _find_donor(rows: Dataset, position: int) -> int | None:
    """Draws a row that has the same kinds of media as this one, and none of its pictures. The draw is repeatable."""

    def media(row: Row) -> set[bytes | str]:
        return {*row.images, *(part for video in row.videos for part in video.media)}

    row = rows[position]
    draws = random.Random(position).sample(range(len(rows)), min(len(rows), MAX_DONOR_DRAWS)) if media(row) else []
    for drawn in draws:
        try:
            other = rows[drawn]
        except BadRow:
            continue
        is_alike = (bool(other.images), bool(other.videos)) == (bool(row.images), bool(row.videos))
        if is_alike and not media(other) & media(row):
            return drawn
    return None
