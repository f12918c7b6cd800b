"""The actor's and the critic's loss on a mini-batch, as functions that the driver sends to the workers.

An objective holds one unpadded array for each response, and the worker pads those of one micro-batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from conf.actor_schema import ActorConfig
from conf.algorithm_schema import RolloutCorrectionConfig
from trainer.algorithms.correction import accepted_mask, bounded_weights
from trainer.algorithms.kl import estimate_kl
from trainer.algorithms.loss_aggregation import LossNormalizer
from trainer.algorithms.losses import (
    AVERAGED_BY_RESPONSE,
    LossInput,
    TokenLosses,
    clipped_value_loss,
    find_policy_loss,
    reinforce,
)
from trainer.algorithms.padding import Ragged, pad
from workers.batch import TokenLogProbs, TokenValues
from workers.upload import upload


@dataclass(frozen=True)
class PerResponseObjective:
    """The base of objectives in which every field that is a list has one item for each response."""

    def select(self, responses: Sequence[int]) -> Self:
        lists: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, list)}
        return replace(self, **{name: [items[index] for index in responses] for name, items in lists.items()})


@dataclass(frozen=True)
class PolicyObjective(PerResponseObjective):
    """The policy loss, with the entropy bonus and the KL loss."""

    config: ActorConfig
    normalizer: LossNormalizer
    mask: Ragged  # bool: the tokens that rejection sampling accepted
    advantages: Ragged
    # The log-probs that the ratio is taken against. None means on-policy: they are this pass's own, detached.
    old_log_probs: Ragged | None = None
    ref_log_probs: Ragged | None = None
    is_weights: Ragged | None = None
    # If set, rollout correction is computed here, from this pass's log-probs and `rollout_log_probs`.
    correction: RolloutCorrectionConfig | None = None
    rollout_log_probs: Ragged | None = None
    is_weight_normalizer: float = 1.0
    step: int = 0
    high_entropy: Ragged | None = None  # bool: the tokens that `top_entropy_quantile` keeps
    high_covariance: Ragged | None = None  # bool: the tokens chosen for `clip_cov` or `kl_cov`

    def __call__(self, output: TokenLogProbs) -> tuple[Tensor, dict[str, Tensor]]:
        return self.on_advantages(output, padded_like(self.advantages, output.log_probs))

    def old(self, log_probs: Tensor) -> Tensor:
        """Returns the log-probs that the ratio is taken against, given this pass's."""
        return log_probs.detach() if self.old_log_probs is None else padded_like(self.old_log_probs, log_probs)

    def on_advantages(self, output: TokenLogProbs, advantages: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Evaluates the objective with the given advantages, [responses, longest]."""
        config, normalizer, log_probs = self.config, self.normalizer, output.log_probs
        mask, old_log_probs = padded_like(self.mask, log_probs), self.old(log_probs)
        policy_mask, is_weights = self.rollout_correction(log_probs.detach(), mask)

        ref_log_probs, chosen = (
            None if arrays is None else padded_like(arrays, log_probs)
            for arrays in (self.ref_log_probs, self.high_covariance)
        )
        inputs = LossInput(
            log_probs, old_log_probs, advantages, policy_mask, output.entropy, ref_log_probs, self.step, chosen
        )
        losses, reported = self._without_dropped_tokens(inputs, *self._token_losses(inputs))
        zeros = torch.zeros_like(mask)
        reported = {"pg_clipfrac": zeros, "pg_clipfrac_lower": zeros, "ppo_kl": old_log_probs - log_probs, **reported}
        metrics = {name: normalizer.mean_term(values, policy_mask) for name, values in reported.items()}

        name = config.policy_loss.loss_mode
        mode = "seq-mean-token-mean" if name in AVERAGED_BY_RESPONSE else config.loss_agg_mode
        if name == "geo_mean" and isinstance(is_weights, Tensor):
            is_weights = inputs.response_means((is_weights + 1e-10).log()).exp()
        loss = metrics["pg_loss"] = normalizer.loss_term(is_weights * losses, policy_mask, mode)
        if config.entropy_coeff:
            loss = loss - config.entropy_coeff * normalizer.loss_term(output.entropy, mask, config.loss_agg_mode)
        if config.use_kl_loss:
            assert ref_log_probs is not None
            kl = estimate_kl(log_probs, ref_log_probs, config.kl_loss_type)
            kl = kl * inputs.ratio if config.use_unbiased_kl else kl
            metrics["kl_loss"] = normalizer.loss_term(kl, mask, config.loss_agg_mode)
            loss = loss + config.kl_loss_coef * metrics["kl_loss"]
        return loss, metrics

    def rollout_correction(self, log_probs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | float]:
        """Returns the mask and the IS weights of the policy loss."""
        if not (config := self.correction):
            return mask, 1.0 if self.is_weights is None else padded_like(self.is_weights, log_probs)
        log_ratio = log_probs - padded_like(self.rollout_log_probs, log_probs)
        accepted = accepted_mask(log_ratio, mask, config)
        if not config.applies_is_weights:
            return accepted, 1.0
        return accepted, bounded_weights(log_ratio, mask, config) / self.is_weight_normalizer

    def _without_dropped_tokens(self, inputs: LossInput, losses: Tensor, reported: dict[str, Tensor]) -> TokenLosses:
        """Zeroes the policy loss of low-entropy tokens and off-policy responses. They stay in its denominator."""
        config, log_probs = self.config, inputs.log_probs.detach()
        if config.top_entropy_quantile < 1:
            losses = losses.where(padded_like(self.high_entropy, log_probs), 0)
        if config.off_policy_sequence_mask_delta is None:
            return losses, reported
        from_engine = config.off_policy_sequence_mask_source == "rollout"
        before = padded_like(self.rollout_log_probs, log_probs) if from_engine else inputs.old_log_probs
        has_fallen = inputs.response_means(before - log_probs) > config.off_policy_sequence_mask_delta
        dropped = has_fallen & (inputs.advantages < 0)
        return losses.masked_fill(dropped, 0), {**reported, "off_policy_masked": dropped}

    def _token_losses(self, inputs: LossInput) -> TokenLosses:
        """Calls the configured loss function, and checks the shapes that it returns."""
        name, kwargs = self.config.policy_loss.loss_mode, self.config.policy_loss.loss_kwargs
        function = reinforce if self.correction and self.correction.uses_reinforce else find_policy_loss(name, kwargs)
        result = function(inputs, self.config)
        losses, reported = result if isinstance(result, tuple) else (result, {})
        for tensor in (losses, *reported.values()):
            if not isinstance(tensor, Tensor) or tensor.shape != inputs.mask.shape:
                found = getattr(tensor, "shape", type(tensor))
                raise ValueError(
                    f"{name} returned {found}. It must return one value a token, {list(inputs.mask.shape)}."
                )
        return losses, reported


@dataclass(frozen=True)
class ValueObjective(PerResponseObjective):
    """PPO's clipped value loss."""

    clip_range: float
    loss_agg_mode: str
    normalizer: LossNormalizer
    mask: Ragged  # bool: the tokens that rejection sampling accepted
    old_values: Ragged
    returns: Ragged

    def __call__(self, output: TokenValues) -> tuple[Tensor, dict[str, Tensor]]:
        values = output.values
        mask, old_values, returns = (
            padded_like(arrays, values) for arrays in (self.mask, self.old_values, self.returns)
        )
        losses, reported = clipped_value_loss(values, old_values, returns, self.clip_range)
        loss = self.normalizer.loss_term(losses, mask, self.loss_agg_mode)
        reported["vpred_mean"] = values
        metrics = {name: self.normalizer.mean_term(value, mask) for name, value in reported.items()}
        return loss, {**metrics, "vf_loss": loss}


def padded_like(arrays: Ragged | None, like: Tensor) -> Tensor:
    assert arrays is not None
    return upload(pad(arrays), like.device.type)
