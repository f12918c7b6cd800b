"""Per-token estimators of the KL divergence from the reference, and KL as a penalty on rewards."""

from torch import Tensor

from conf.algorithm_schema import AlgorithmConfig

_SYNONYMS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}


def estimate_kl(log_probs: Tensor, ref_log_probs: Tensor, estimator: str) -> Tensor:
    gap, name = log_probs - ref_log_probs, estimator.removesuffix("+")
    k2 = gap.square() / 2
    match _SYNONYMS.get(name, name):
        case "k1":
            value = gap
        case "abs":
            value = gap.abs()
        case "k2":
            value = k2
        case "k3":
            bounded = (-gap).clamp(-20, 20)
            value = (bounded.expm1() - bounded).clamp(-10, 10)
        case _:
            raise ValueError(f"There is no KL estimator {estimator}.")
    # With a plus: the same value, and k2's gradient.
    return k2 - k2.detach() + value.detach() if estimator.endswith("+") else value


class KLPenalty:
    """Its whole state is `coefficient`."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self.config = config
        self.coefficient = config.kl_ctrl.kl_coef

    def apply(self, rewards: Tensor, old: Tensor, ref: Tensor, mask: Tensor) -> tuple[Tensor, dict[str, float]]:
        """All [responses, tokens]. An adaptive coefficient moves after it is used."""
        kl = estimate_kl(old.double(), ref.double(), self.config.kl_penalty) * mask
        observed, used = (kl.sum(dim=1) / mask.sum(dim=1).clamp(min=1)).mean().item(), self.coefficient
        control = self.config.kl_ctrl
        if control.type == "adaptive":
            error = min(max(observed / control.target_kl - 1, -0.2), 0.2)
            self.coefficient *= 1 + error * len(mask) / control.horizon
        return rewards - used * kl, {"reward_kl_penalty": observed, "reward_kl_penalty_coeff": used}
