"""Per-token estimators of the KL divergence from the reference."""

from torch import Tensor


def low_variance_kl(log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    log_ratio = (ref_log_probs - log_probs).clamp(-20, 20)
    return (log_ratio.expm1() - log_ratio).clamp(-10, 10)
