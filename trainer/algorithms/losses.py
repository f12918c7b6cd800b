"""The per-token policy and value losses. All tensors are [responses, tokens], and hold whole responses."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conf.actor_schema import ActorConfig
from workers.user_code import load_import_path


@dataclass(frozen=True)
class LossInput:
    """What a policy loss is given for one micro-batch."""

    log_probs: Tensor  # Only this tensor has a gradient.
    old_log_probs: Tensor
    advantages: Tensor
    mask: Tensor  # bool: the tokens that rejection sampling accepted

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
    log_ratio = (inputs.log_probs - inputs.old_log_probs) * inputs.mask
    mean_log_ratio = log_ratio.sum(dim=1, keepdim=True) / inputs.mask.sum(dim=1, keepdim=True).clamp(min=1)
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


# Where the advantage is zero, each of these and its gradient are zero. Skipping zero-advantage groups relies on that.
BUILT_IN: dict[str, PolicyLoss] = {
    "vanilla": vanilla,
    "bypass_mode": vanilla,
    "gspo": gspo,
    "cispo": cispo,
    "sapo": sapo,
}


def find_policy_loss(name: str) -> PolicyLoss:
    """Returns the built-in loss with that name, or imports the user's."""
    return BUILT_IN.get(name) or load_import_path(name, "actor_rollout_ref.actor.policy_loss.loss_mode")


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_range: float) -> TokenLosses:
    """Computes half the squared error of the values or of the clipped values, whichever is larger."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip_range, old_values + clip_range) - returns).square()
    return torch.maximum(plain, clipped) / 2, {"vf_clipfrac": clipped > plain}


def _clip(ratio: Tensor, config: ActorConfig) -> Tensor:
    low = config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low
    high = config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high
    return ratio.clamp(1 - low, 1 + high)


def _clipped_loss(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> TokenLosses:
    plain, clipped = -advantages * ratio, -advantages * _clip(ratio, config)
    return torch.where(clipped > plain, clipped, plain), {"pg_clipfrac": clipped > plain}
