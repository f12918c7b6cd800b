"""The per-token policy and value losses. All tensors are [responses, tokens], and hold whole responses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conf.actor_schema import ActorConfig
from trainer.algorithms.user_functions import load_with_kwargs


@dataclass(frozen=True)
class LossInput:
    """What a policy loss is given for one micro-batch."""

    log_probs: Tensor  # Only this and `entropy` have a gradient.
    old_log_probs: Tensor
    advantages: Tensor
    mask: Tensor  # bool: the tokens that rejection sampling accepted
    entropy: Tensor | None = None  # Of the current policy.
    ref_log_probs: Tensor | None = None  # None if the job has no reference model.
    step: int = 0  # Counted from 1.
    chosen: Tensor | None = None  # bool: the tokens that the driver chose for `clip_cov` or `kl_cov`

    def response_means(self, values: Tensor) -> Tensor:
        """Returns each response's mean over its unmasked tokens, as [responses, 1]."""
        return values.where(self.mask, 0).sum(dim=1, keepdim=True) / self.mask.sum(dim=1, keepdim=True).clamp(min=1)

    @property
    def ratio(self) -> Tensor:
        """Each token's probability under the current policy, divided by that under the old one."""
        return (self.log_probs - self.old_log_probs).clamp(-20, 20).exp()


# The losses, and per-token quantities whose means are reported as `actor/<name>`.
TokenLosses = tuple[Tensor, dict[str, Tensor]]
PolicyLoss = Callable[[LossInput, ActorConfig], Tensor | TokenLosses]


def vanilla(inputs: LossInput, config: ActorConfig) -> TokenLosses:
    """Computes PPO's clipped loss, with a dual clip under negative advantages."""
    losses, indicators = _clipped_loss(inputs.ratio, inputs.advantages, config)
    if config.clip_ratio_c is None:
        return losses, indicators
    ceiling = -inputs.advantages * config.clip_ratio_c
    capped = (inputs.advantages < 0) & (losses > ceiling)
    return torch.where(capped, ceiling, losses), {**indicators, "pg_clipfrac_lower": capped}


def gspo(inputs: LossInput, config: ActorConfig) -> TokenLosses:
    """Computes the clipped loss on each response's mean log-ratio. Each token keeps its own log-prob's gradient."""
    mean_log_ratio = inputs.response_means(inputs.log_probs - inputs.old_log_probs)
    ratio = (inputs.log_probs - inputs.log_probs.detach() + mean_log_ratio.detach()).clamp(max=10).exp()
    return _clipped_loss(ratio, inputs.advantages, config)


def cispo(inputs: LossInput, config: ActorConfig) -> TokenLosses:
    """Weighs the REINFORCE loss by the clipped, detached ratio, so that clipped tokens keep a gradient."""
    ratio = inputs.ratio.detach()
    clipped = _clip(ratio, config)
    return -clipped * inputs.advantages * inputs.log_probs, {"pg_clipfrac": clipped != ratio}


def sapo(inputs: LossInput, config: ActorConfig) -> Tensor:
    """Replaces the clip by a sigmoid gate, whose temperature depends on the advantage's sign."""
    ratio = inputs.ratio
    tau = torch.full_like(ratio, config.tau_neg).masked_fill(inputs.advantages > 0, config.tau_pos)
    return -inputs.advantages * (4 / tau) * torch.sigmoid(tau * (ratio - 1))


def reinforce(inputs: LossInput, config: ActorConfig) -> Tensor:
    return -inputs.advantages * inputs.log_probs


def geo_mean(inputs: LossInput, config: ActorConfig) -> TokenLosses:
    """Computes GMPO's loss, on the geometric mean of a response's ratios. Each ratio is clipped in log space."""
    (low, high), advantages = _clip_ranges(config), inputs.advantages
    log_ratio = inputs.log_probs - inputs.old_log_probs
    clipped = torch.where(advantages > 0, log_ratio.clamp(max=high), log_ratio.clamp(min=-low)) * (advantages != 0)
    # Each token has the response's value and its own part of the gradient, so a mask on it removes just that part.
    ratio = (clipped - clipped.detach() + inputs.response_means(clipped.detach())).clamp(max=20).exp()
    return -inputs.response_means(advantages) * ratio, {
        "pg_clipfrac": (advantages > 0) & (log_ratio > high),
        "pg_clipfrac_lower": (advantages < 0) & (log_ratio < -low),
    }


def dppo_tv(inputs: LossInput, config: ActorConfig) -> TokenLosses:
    """Computes DPPO's loss, whose trust region bounds the change of the token's probability."""
    change = inputs.log_probs.detach().exp() - inputs.old_log_probs.exp()
    return _dppo(inputs, config, change.abs())


def dppo_kl(inputs: LossInput, config: ActorConfig) -> TokenLosses:
    """Computes DPPO's loss, whose trust region bounds the KL divergence on whether this token is sampled."""
    log_probs, old = inputs.log_probs.detach(), inputs.old_log_probs
    others, old_others = -log_probs.expm1(), -old.expm1()
    divergence = old.exp() * (old - log_probs) + old_others * ((old_others + 1e-8) / (others + 1e-8)).log()
    return _dppo(inputs, config, divergence)


def clip_cov(inputs: LossInput, config: ActorConfig) -> TokenLosses:
    """Computes PPO's clipped loss without a dual clip, and makes it zero on chosen tokens that are not clipped."""
    assert inputs.chosen is not None
    losses, indicators = _clipped_loss(inputs.ratio, inputs.advantages, config)
    zeroed = inputs.chosen & ~indicators["pg_clipfrac"]
    return losses * ~zeroed, {"pg_clipfrac": zeroed}


def kl_cov(inputs: LossInput, config: ActorConfig) -> Tensor:
    """Computes the unclipped loss, and holds the chosen tokens near their old log-probs."""
    assert inputs.chosen is not None
    distance = (inputs.log_probs - inputs.old_log_probs).abs()
    return -inputs.advantages * inputs.ratio + config.policy_loss.ppo_kl_coef * distance * inputs.chosen


# Where a response's advantages are zero, each of these and its gradient are zero, except on the tokens chosen for
# `kl_cov`. Skipping zero-advantage groups relies on that.
BUILT_IN: dict[str, PolicyLoss] = {
    "vanilla": vanilla,
    "bypass_mode": vanilla,
    "gspo": gspo,
    "cispo": cispo,
    "sapo": sapo,
    "geo_mean": geo_mean,
    "dppo_tv": dppo_tv,
    "dppo_kl": dppo_kl,
    "gpg": reinforce,
    "clip_cov": clip_cov,
    "kl_cov": kl_cov,
}
# These are defined as a mean over responses, whatever `loss_agg_mode` says.
AVERAGED_BY_RESPONSE = ("sapo", "geo_mean")


def find_policy_loss(name: str, kwargs: Mapping[str, Any] | None = None) -> PolicyLoss:
    """Returns the built-in loss with that name, or imports the user's and binds its keyword arguments."""
    section = "actor_rollout_ref.actor.policy_loss"
    return BUILT_IN.get(name) or load_with_kwargs(name, f"{section}.loss_mode", kwargs, f"{section}.loss_kwargs")


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_range: float) -> TokenLosses:
    """Computes half the squared error of the values or of the clipped values, whichever is larger."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip_range, old_values + clip_range) - returns).square()
    return torch.maximum(plain, clipped) / 2, {"vf_clipfrac": clipped > plain}


def _clip_ranges(config: ActorConfig) -> tuple[float, float]:
    low = config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low
    high = config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high
    return low, high


def _clip(ratio: Tensor, config: ActorConfig) -> Tensor:
    low, high = _clip_ranges(config)
    return ratio.clamp(1 - low, 1 + high)


def _dppo(inputs: LossInput, config: ActorConfig, divergence: Tensor) -> TokenLosses:
    """Drops each token that has moved too far in its advantage's direction, and weighs the others by their ratio."""
    (low, high), advantages, ratio = _clip_ranges(config), inputs.advantages, inputs.ratio.detach()
    dropped = ((advantages > 0) & (ratio > 1) & (divergence > high)) | (
        (advantages < 0) & (ratio < 1) & (divergence > low)
    )
    capped = ratio if config.clip_ratio_c is None else ratio.clamp(max=config.clip_ratio_c)
    indicators = {"pg_clipfrac": dropped, "pg_clipfrac_lower": (capped < ratio) & (advantages != 0) & ~dropped}
    return -advantages * capped * inputs.log_probs * ~dropped, indicators


def _clipped_loss(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> TokenLosses:
    plain, clipped = -advantages * ratio, -advantages * _clip(ratio, config)
    return torch.where(clipped > plain, clipped, plain), {"pg_clipfrac": clipped > plain}
