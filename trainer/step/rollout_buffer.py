"""Holds the groups that have been drawn and not yet trained on, and decides how many more a step needs."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from conf.schema import Config
from trainer.data.rows import Row
from trainer.episodes.progress import GroupProgress
from trainer.experience import Rollout
from workers.batch import Prompt


@dataclass(frozen=True)
class RolloutSchedule:
    """When a group is generated, in relation to the step that trains on it."""

    batch_size: int
    is_async: bool  # The engine has its own devices, and works on the next step while this one trains.
    carries_groups: bool  # A group may be begun in one step and continued in a later one.
    partial_tokens: int | None
    batches_ahead: int  # If it is not 0, the engine is interrupted once a step has its groups.
    max_span: int | None  # The most steps from the weights that began a group to its update, both included.
    drops_stale: bool  # If False, a group that has reached `max_span` is finished at once.

    @classmethod
    def from_config(cls, config: Config) -> Self:
        modes = config.trainer.v1
        return cls(
            batch_size=config.data.train_batch_size,
            is_async=config.is_async,
            carries_groups=config.carries_groups,
            partial_tokens=config.actor_rollout_ref.rollout.partial_tokens,
            batches_ahead=modes.batches_ahead,
            max_span=modes.sampler.max_off_policy_threshold,
            drops_stale=modes.sampler.max_off_policy_strategy == "drop",
        )


@dataclass(eq=False)
class BufferedGroup:
    """A group, from when its row is drawn until it is trained on or discarded."""

    row: Row
    position: int  # Of the row in the dataset.
    row_prompt: Prompt  # An environment's reset may give the group another.
    progress: GroupProgress
    rollout: Rollout | None = None  # It is set when the group is complete and its scoring has begun.

    def span(self, step: int) -> int:
        """Returns the steps that it would span if `step` trained on it. The weights of version 0 belong to step 1."""
        versions = [episode.versions[0] for episode in self.progress.episodes if episode.versions]
        return step - min(versions, default=step - 1)


@dataclass
class RolloutBuffer:
    """The groups in the order in which they were drawn. Unless the schedule carries groups, each step empties it."""

    schedule: RolloutSchedule
    groups: list[BufferedGroup] = field(default_factory=list)
    # What the coming step has got: the last one's surplus, plus its own groups, minus those that it has discarded.
    intake: int = 0
    draws: int = 0  # How often the coming step has drawn prompts.

    @property
    def complete(self) -> list[BufferedGroup]:
        return [group for group in self.groups if group.progress.is_complete]

    def missing(self, steps_left: int) -> int:
        """Returns how many more groups to begin for the coming step. `steps_left` counts that one too."""
        schedule = self.schedule
        if not schedule.batches_ahead:
            return schedule.batch_size - self.intake
        # An engine with its own devices is given its groups during the step before.
        batches = min(schedule.batches_ahead + (not schedule.is_async), steps_left)
        return batches * schedule.batch_size - len(self.groups)

    def add(self, groups: list[BufferedGroup]) -> None:
        """Takes the groups of one draw."""
        self.groups += groups
        self.intake += len(groups)
        self.draws += 1

    def discard(self, groups: Collection[BufferedGroup]) -> None:
        discarded = set(groups)
        self.groups = [group for group in self.groups if group not in discarded]
        self.intake -= len(discarded)

    def clear(self) -> None:
        self.groups, self.intake, self.draws = [], 0, 0

    def renew_allowances(self, step: int, version: int, first: int) -> None:
        """Lets the groups from index `first` on sample what one step allows, with the weights of this `version`."""
        for group in self.groups[first:]:
            is_due = self._is_due(max(group.span(step), step - version))
            group.progress.allow(math.inf if is_due else self.schedule.partial_tokens or math.inf)

    def stale(self, step: int) -> list[BufferedGroup]:
        """Returns the complete groups that are too old to train on."""
        limit = self.schedule.max_span if self.schedule.drops_stale else None
        return [group for group in self.complete if group.span(step) > limit] if limit else []

    def has_batch(self, step: int) -> bool:
        """Returns whether an engine that runs ahead may be interrupted, because the step can train."""
        size = self.schedule.batch_size
        if not self.schedule.max_span:
            return len(self.groups) >= size and all(group.progress.is_complete for group in self.groups[:size])
        is_awaited = any(self._is_due(group.span(step)) and not group.progress.is_complete for group in self.groups)
        return len(self.complete) - len(self.stale(step)) >= size and not is_awaited

    def take_batch(self) -> list[BufferedGroup]:
        """Removes and returns the oldest complete groups, which may be fewer than a batch."""
        batch = self.complete[: self.schedule.batch_size]
        self.discard(batch if self.schedule.carries_groups else self.groups)
        self.intake, self.draws = len(self.complete), 0
        return batch

    def _is_due(self, span: int) -> bool:
        limit = None if self.schedule.drops_stale else self.schedule.max_span
        return bool(limit and span >= limit)
