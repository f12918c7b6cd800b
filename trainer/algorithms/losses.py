"""Per-token policy losses. All tensors are [responses, tokens]."""

import torch
from torch import Tensor

from conf.schema import ActorConfig


def clipped_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, config: ActorConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO's clipped loss with a dual clip, and per-token indicators of where each clip acted."""
    low = config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low
    high = config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high
    ratio = (log_probs - old_log_probs).clamp(-20, 20).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    loss, ceiling = torch.maximum(plain, clipped), -advantages * config.clip_ratio_c
    capped = (advantages < 0) & (loss > ceiling)
    return torch.where(capped, ceiling, loss), {"pg_clipfrac": clipped > plain, "pg_clipfrac_lower": capped}
