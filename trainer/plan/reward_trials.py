"""Scores made-up replies with the job's rewards, finds the form that they pay best, and says what looks wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from trainer.plan.reply_forms import ReplyForm, plausible_forms
from trainer.rewards.requests import tokenized_group
from workers.batch import Group, Prompt, Response
from workers.reward.builtin import ENVIRONMENT_REWARD, ZERO_REWARD
from workers.reward.builtin.answers import example_answers
from workers.reward.messages import RewardResult
from workers.reward.registry import RewardSpec
from workers.reward.worker import RewardWorker
from workers.turn import Turn

# Only so many kinds of rows get every form tried, since each call of a judge costs money.
MAX_SEARCHES = 4
# A smaller difference between two forms comes from their lengths, and not from how they are written.
_MARGIN = 0.05
# These built-in rewards give a made-up reply 0 at best.
_UNEARNED = ("repetition", "soft_overlong", ENVIRONMENT_REWARD, ZERO_REWARD)


@dataclass(frozen=True)
class Trial:
    """A right and a wrong reply to one row, and their results under each reward that applies, by label."""

    replies: tuple[str, str]
    results: dict[str, tuple[RewardResult, RewardResult]]
    totals: tuple[float, float]  # The weighted sums, which are the replies' scores.

    @property
    def failures(self) -> list[RewardResult]:
        return [result for pair in self.results.values() for result in pair if result.failure]

    @property
    def earned(self) -> dict[str, float]:
        """What the right reply got from each reward that pays, and from each format score that one reports."""
        earned = {}
        for label, (right, _) in self.results.items():
            if right.value is not None and label not in _UNEARNED:
                earned[label] = right.value
                earned |= {f"{label}'s {name}": value for name, value in right.details.items() if "format" in name}
        return earned

    def beats(self, other: "Trial") -> bool:
        return (len(self.failures), other.totals[0] + _MARGIN) < (len(other.failures), self.totals[0])


@dataclass
class RowKind:
    """The trials on rows that have the same rewards, data source and instructions, so that one form suits them."""

    row: Row  # The first such row. The forms are tried on it.
    prefill: str
    form: ReplyForm  # The form that scored best.
    trials: list[Trial]  # One in that form for each row.
    other_forms: list[Trial] = field(default_factory=list)
    repeating: Trial | None = None  # The first row's replies, written as if the prompt held no prefill.
    was_searched: bool = False

    @property
    def all_trials(self) -> list[Trial]:
        return [*self.trials, *self.other_forms]

    def warnings(self, has_all_rewards: bool) -> Iterator[str]:
        """Yields a message for each sign that the rewards would not teach the task."""
        has_results = self.trials[0].results.keys() - {ZERO_REWARD}
        if not self.was_searched or not has_results or any(trial.failures for trial in self.trials):
            return
        where, has_answer = f"On rows such as {self.row.where}", bool(example_answers(self.row.answer)[0])
        for name in self.trials[0].earned:
            best = max(trial.earned.get(name, -math.inf) for trial in self.all_trials)
            if self.repeating and self.repeating.earned.get(name, -math.inf) > best + _MARGIN:
                yield (
                    f"{where}, the reward {name} pays more for a reply that repeats {self.prefill!r}, which the prompt "
                    "already holds. Give your function a `prefill` parameter, and put that before the response."
                )
            elif best <= 0 and (has_answer or "format" in name):
                start = f" Every reply starts with {self.prefill!r}." * bool(self.prefill)
                yield f"{where}, no right reply earned the reward {name}, in any form that was tried.{start}"
        if has_answer and has_all_rewards and not any(trial.totals[0] > trial.totals[1] for trial in self.trials):
            yield f"{where}, a right reply scores no more than a wrong one. Check the rewards and data.answer_key."


class RewardTrials:
    """Tries the rewards on one row after another, and collects the trials by kind of row."""

    def __init__(self, worker: RewardWorker, specs: list[RewardSpec], encoder: PromptEncoder) -> None:
        self.worker = worker
        self.specs = specs
        self.encoder = encoder
        self.kinds: dict[object, RowKind] = {}

    def add(self, row: Row, prompt: Prompt) -> None:
        problem = tokenized_group(self.encoder, row, Group(prompt, ()), step=1).problem
        forms = plausible_forms(problem.prompt)
        key = (tuple(spec.applies_to(problem) for spec in self.specs), str(row.columns.get("data_source")), forms[0])
        if kind := self.kinds.get(key):
            kind.trials.append(self._score(row, prompt, kind.form.replies(row.answer, problem.prefill)))
            return
        first = self._score(row, prompt, forms[0].replies(row.answer, problem.prefill))
        kind = self.kinds[key] = RowKind(row, problem.prefill, forms[0], [first])
        if len(self.kinds) <= MAX_SEARCHES:
            self._search(kind, prompt, forms[1:])

    def _search(self, kind: RowKind, prompt: Prompt, forms: list[ReplyForm]) -> None:
        """Tries further forms on the kind's first row, until one earns every reward in full."""
        row, kind.was_searched = kind.row, True
        for form in forms:
            best, replies = kind.trials[0], form.replies(row.answer, kind.prefill)
            if not best.failures and all(value >= 1 - _MARGIN for value in best.earned.values()):
                return
            # A reward may raise on a form that it cannot read. A hang or an outage is not worth repeating.
            failures = [failure for trial in kind.all_trials for failure in trial.failures]
            if any(failure.failure in ("timeout", "crash") or not failure.has_fallback for failure in failures):
                return
            if all(replies != trial.replies for trial in kind.all_trials):
                trial = self._score(row, prompt, replies)
                if trial.beats(best):
                    kind.form, kind.trials[0], trial = form, trial, best
                kind.other_forms.append(trial)
        if "<think>" in kind.prefill:
            kind.repeating = self._score(row, prompt, kind.form.replies(row.answer, ""))

    def _score(self, row: Row, prompt: Prompt, replies: tuple[str, str]) -> Trial:
        tokens = (self.encoder.tokenizer.encode(text, add_special_tokens=False) for text in replies)
        responses = tuple(Response.sampled(ids, [0.0] * len(ids), stop_tokens=ids[-1:]) for ids in tokens)
        if self.encoder.agents and self.encoder.agents.is_episode(row):  # Rewards then get `num_turns` and the like.
            responses = tuple(replace(own, turns=(Turn(text),)) for own, text in zip(responses, replies, strict=True))
        (scored,) = self.worker.decode_and_score([tokenized_group(self.encoder, row, Group(prompt, responses), step=1)])
        pairs = zip(self.specs, zip(*scored.results, strict=True), strict=True)
        results = {spec.label: pair for spec, pair in pairs if pair != (RewardResult(), RewardResult())}
        right, wrong = (
            sum(spec.weight * (result.value or 0) for spec, result in zip(self.specs, by_reward, strict=True))
            for by_reward in scored.results
        )
        return Trial(replies, results, (right, wrong))
