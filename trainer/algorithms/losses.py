"""Per-token losses. All tensors are [responses, tokens], and hold whole responses."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conf.schema import ActorConfig
from workers.user_code import load_import_path


@dataclass(frozen=True)
class LossInput:
    log_probs: Tensor  # The only one with a gradient.
    old_log_probs: Tensor
    advantages: Tensor
    mask: Tensor  # bool, after rejection

    @property
    def ratio(self) -> Tensor:
        return (self.log_probs - self.old_log_probs).clamp(-20, 20).exp()


# The losses, and per-token quantities whose means are reported as `actor/<name>`.
TokenLosses = tuple[Tensor, dict[str, Tensor]]
PolicyLoss = Callable[[LossInput, ActorConfig], Tensor | TokenLosses]


def vanilla(inputs: LossInput, config: ActorConfig) -> TokenLosses:
    losses, indicators = _pessimistic(inputs.ratio, inputs.advantages, config)
    if config.clip_ratio_c is None:
        return losses, indicators
    ceiling = -inputs.advantages * config.clip_ratio_c
    capped = (inputs.advantages < 0) & (losses > ceiling)
    return torch.where(capped, ceiling, losses), {**indicators, "pg_clipfrac_lower": capped}


def gspo(inputs: LossInput, config: ActorConfig) -> TokenLosses:
    """Every token has its response's mean log-ratio as value, and its own log-prob's gradient."""
    gaps = (inputs.log_probs - inputs.old_log_probs) * inputs.mask
    mean_gap = gaps.sum(dim=1, keepdim=True) / inputs.mask.sum(dim=1, keepdim=True).clamp(min=1)
    ratio = (inputs.log_probs - inputs.log_probs.detach() + mean_gap.detach()).clamp(max=10).exp()
    return _pessimistic(ratio, inputs.advantages, config)


def cispo(inputs: LossInput, config: ActorConfig) -> TokenLosses:
    ratio = inputs.ratio.detach()
    clipped = _clip(ratio, config)
    return -clipped * inputs.advantages * inputs.log_probs, {"pg_clipfrac": clipped != ratio}


def sapo(inputs: LossInput, config: ActorConfig) -> Tensor:
    ratio = inputs.ratio
    tau = torch.full_like(ratio, config.tau_neg).masked_fill(inputs.advantages > 0, config.tau_pos)
    return -inputs.advantages * (4 / tau) * torch.sigmoid(tau * (ratio - 1))


def reinforce(inputs: LossInput, config: ActorConfig) -> Tensor:
    return -inputs.advantages * inputs.log_probs


# Each is zero, with a zero gradient, wherever the advantage is; the skipping of groups relies on that.
BUILT_IN: dict[str, PolicyLoss] = {
    "vanilla": vanilla,
    "bypass_mode": vanilla,
    "gspo": gspo,
    "cispo": cispo,
    "sapo": sapo,
}


def find_policy_loss(name: str) -> PolicyLoss:
    return BUILT_IN.get(name) or load_import_path(name, "actor_rollout_ref.actor.policy_loss.loss_mode")


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_range: float) -> TokenLosses:
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip_range, old_values + clip_range) - returns).square()
    return torch.maximum(plain, clipped) / 2, {"vf_clipfrac": clipped > plain}


def _clip(ratio: Tensor, config: ActorConfig) -> Tensor:
    low = config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low
    high = config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high
    return ratio.clamp(1 - low, 1 + high)


def _pessimistic(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> TokenLosses:
    plain, clipped = -advantages * ratio, -advantages * _clip(ratio, config)
    return torch.where(clipped > plain, clipped, plain), {"pg_clipfrac": clipped > plain}
