"""Per-token estimators of the KL divergence from the reference, and KL as a penalty on rewards."""

import numpy as np
from torch import Tensor

from conf.algorithm_schema import KLControlConfig
from trainer.algorithms.padding import Ragged, map_padded

_SYNONYMS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}


def estimate_kl(log_probs: Tensor, ref_log_probs: Tensor, estimator: str) -> Tensor:
    """Returns each token's estimate of KL(policy, reference), by the estimator with that name."""
    log_ratio, name = log_probs - ref_log_probs, estimator.removesuffix("+")
    k2 = log_ratio.square() / 2
    match _SYNONYMS.get(name, name):
        case "k1":
            value = log_ratio
        case "abs":
            value = log_ratio.abs()
        case "k2":
            value = k2
        case "k3":
            bounded = (-log_ratio).clamp(-20, 20)
            value = (bounded.expm1() - bounded).clamp(-10, 10)
        case _:
            raise ValueError(f"There is no KL estimator {estimator}.")
    # An estimator whose name ends in + keeps its value and takes k2's gradient.
    return k2 - k2.detach() + value.detach() if estimator.endswith("+") else value


class KLController:
    """Computes the KL penalty on rewards, with a fixed or an adaptive coefficient. Its only state is `coefficient`."""

    def __init__(self, config: KLControlConfig, estimator: str) -> None:
        self.config = config
        self.estimator = estimator
        self.coefficient = config.kl_coef

    def penalties(self, old: Ragged, ref: Ragged, masks: Ragged) -> tuple[list[np.ndarray], dict[str, float]]:
        """Returns the float64 penalty on each token, and metrics. An adaptive coefficient is updated afterwards."""

        def masked_kl(old_log_probs: Tensor, ref_log_probs: Tensor, mask: Tensor) -> Tensor:
            return estimate_kl(old_log_probs.double(), ref_log_probs.double(), self.estimator) * mask

        kls, coefficient = map_padded(masked_kl, old, ref, masks), self.coefficient
        mean_kl = float(np.mean([kl.sum() / max(mask.sum(), 1) for kl, mask in zip(kls, masks, strict=True)]))
        if self.config.type == "adaptive":
            error = min(max(mean_kl / self.config.target_kl - 1, -0.2), 0.2)
            self.coefficient *= 1 + error * len(masks) / self.config.horizon
        return [coefficient * kl for kl in kls], {"reward_kl_penalty": mean_kl, "reward_kl_penalty_coeff": coefficient}
