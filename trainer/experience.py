"""The records that carry a group of responses through a step, from generation to the update."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from trainer.data.rows import Row
from workers.batch import Group, Prompt, Response


@dataclass(frozen=True)
class Reward:
    """The combined result of all reward functions for one response."""

    score: float  # The weighted sum of the parts, plus any overlong penalty.
    parts: dict[str, float] = field(default_factory=dict)  # The unweighted value of each reward that applied.
    details: dict[str, float] = field(default_factory=dict)  # Other numbers that the rewards returned, such as `acc`.
    failed: bool = False
    left_out: bool = False  # Its environment failed, or a reward without a fallback did, so it must not be trained on.
    reasoning: dict[str, str] = field(default_factory=dict)  # What each judge wrote about the response.
    # These two are set only where the overlong penalty is on.
    score_before_penalty: float | None = None
    overlong_penalty: float | None = None

    @property
    def components(self) -> dict[str, float]:
        """Each reward's value and each extra number, by name. A reward hides an extra number of the same name."""
        return {**self.details, **self.parts}

    @property
    def reported_score(self) -> float | None:
        """The score as files show it: None for a response that is left out."""
        return None if self.left_out else self.score


@dataclass(eq=False, repr=False)
class Sample:
    """One response, and all that a step computes for it.

    The step's stages fill in the fields. Reading one too early raises an AttributeError, except for
    `kl_penalty`, `accepted_mask` and `is_masked`, which have initial values. The arrays are float32 [response tokens]
    unless stated, and have no padding.
    """

    response: Response
    text: str = field(init=False)
    reward: Reward = field(init=False)
    old_log_probs: np.ndarray = field(init=False)  # The actor's, before the update. The engine's are in `response`.
    entropy: np.ndarray = field(init=False)
    ref_log_probs: np.ndarray = field(init=False)
    values: np.ndarray = field(init=False)
    kl_penalty: np.ndarray | None = field(init=False, default=None)  # float64, under `use_kl_in_reward`
    accepted_mask: np.ndarray = field(init=False)  # bool: the loss mask, minus what rejection sampling removes
    is_masked: bool = field(init=False, default=False)  # It is truncated, and none of its tokens counts in a loss.
    advantages: np.ndarray = field(init=False)
    returns: np.ndarray = field(init=False)
    is_weights: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.accepted_mask = self.response.loss_mask


@dataclass(eq=False, repr=False)
class Rollout:
    """A dataset row, its prompt and the samples that were generated for it: one group."""

    row: Row
    prompt: Prompt
    samples: list[Sample]
    baseline: float | None = None  # The score of the greedy response, for ReMax.

    @classmethod
    def from_group(cls, row: Row, group: Group) -> Self:
        return cls(row, group.prompt, list(map(Sample, group.responses)))

    @property
    def group(self) -> Group:
        """The prompt and the responses, in the form that workers take."""
        return Group(self.prompt, tuple(sample.response for sample in self.samples))

    @property
    def scores(self) -> list[float]:
        """The scores of the responses that are not left out."""
        return [sample.reward.score for sample in self.samples if not sample.reward.left_out]

    def without_left_out(self) -> Self:
        """Returns the group with only the samples that count, which may be none. The samples are not copied."""
        return replace(self, samples=[sample for sample in self.samples if not sample.reward.left_out])


def samples_of(rollouts: Iterable[Rollout]) -> list[Sample]:
    return [sample for rollout in rollouts for sample in rollout.samples]


def groups_of(rollouts: Iterable[Rollout]) -> list[Group]:
    return [rollout.group for rollout in rollouts]


def mini_batches(rollouts: Sequence[Rollout], size: int, seed: Sequence[int] | None = None) -> list[Sequence[Rollout]]:
    """Cuts a batch into mini-batches of `size` groups, in order, or shuffled by `seed`. The last may be smaller.

    Groups without samples are then dropped, and so are mini-batches that have no other.
    """
    if seed is not None:
        rollouts = [rollouts[index] for index in np.random.default_rng(seed).permutation(len(rollouts))]
    batches = (rollouts[start : start + size] for start in range(0, len(rollouts), size))
    return [kept for batch in batches if (kept := [rollout for rollout in batch if rollout.samples])]
