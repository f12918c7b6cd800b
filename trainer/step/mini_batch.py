"""One of the actor's mini-batches: the groups that its update computes, and the tokens that were ranked in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from conf.actor_schema import ActorConfig
from conf.algorithm_schema import COVARIANCE_LOSSES
from trainer.algorithms.token_ranking import high_covariance_tokens, high_entropy_tokens
from trainer.experience import Rollout, Sample, samples_of


@dataclass(frozen=True)
class MiniBatch:
    """The groups of one optimizer step. The skipped ones count in the loss's normalizer, and are not computed."""

    rollouts: Sequence[Rollout]
    trained: list[Rollout]
    skipped: list[Rollout]
    # bool [tokens] for each sample of the trained groups, or None if the loss does not rank tokens in that way.
    high_entropy: list[np.ndarray] | None
    high_covariance: list[np.ndarray] | None

    @classmethod
    def build(
        cls, rollouts: Sequence[Rollout], config: ActorConfig, skips_zero_advantage: bool, seed: Sequence[int]
    ) -> Self:
        """Ranks the tokens of all groups, and only then skips some, so that skipping does not change the choice."""
        high_entropy, high_covariance = _rank_tokens(samples_of(rollouts), config, seed)

        def has_gradient(sample: Sample) -> bool:
            is_penalized = config.policy_loss.loss_mode == "kl_cov" and high_covariance[sample].any()
            return bool(is_penalized or sample.advantages.any())

        trained: list[Rollout] = []
        skipped: list[Rollout] = []
        for rollout in rollouts:
            is_skipped = skips_zero_advantage and not any(map(has_gradient, rollout.samples))
            (skipped if is_skipped else trained).append(rollout)

        def of_trained(marks: dict[Sample, np.ndarray]) -> list[np.ndarray] | None:
            return [marks[sample] for sample in samples_of(trained)] if marks else None

        return cls(rollouts, trained, skipped, of_trained(high_entropy), of_trained(high_covariance))


def _rank_tokens(
    samples: list[Sample], config: ActorConfig, seed: Sequence[int]
) -> tuple[dict[Sample, np.ndarray], dict[Sample, np.ndarray]]:
    """Returns each sample's tokens of high entropy, and of high covariance. Either is empty if the loss needs none."""
    masks = [sample.accepted_mask for sample in samples]
    high_entropy, high_covariance = [], []
    if config.top_entropy_quantile < 1:
        high_entropy = high_entropy_tokens([sample.entropy for sample in samples], masks, config.top_entropy_quantile)
    if config.policy_loss.loss_mode in COVARIANCE_LOSSES:
        advantages, log_probs = [own.advantages for own in samples], [own.old_log_probs for own in samples]
        high_covariance = high_covariance_tokens(advantages, log_probs, masks, config.policy_loss, seed)
    return dict(zip(samples, high_entropy, strict=False)), dict(zip(samples, high_covariance, strict=False))
