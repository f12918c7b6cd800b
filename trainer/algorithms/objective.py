"""The loss of one mini-batch, as the function of log-probs or values that workers are handed.

An objective's tensors are [responses of the mini-batch, longest].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conf.algorithm_schema import RolloutCorrectionConfig
from conf.schema import ActorConfig
from trainer.algorithms import correction
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.kl import estimate_kl
from trainer.algorithms.losses import LossInput, TokenLosses, clipped_value_loss, find_policy_loss, reinforce
from workers.batch import TokenLogProbs, TokenValues


@dataclass(frozen=True)
class PendingWeights:
    """Importance weights of responses whose old log-probs will come from the update's own forward."""

    config: RolloutCorrectionConfig
    engine_log_probs: Tensor


@dataclass(frozen=True)
class PolicyObjective:
    config: ActorConfig
    totals: Totals
    mask: Tensor  # After rejection.
    advantages: Tensor
    old_log_probs: Tensor | None  # None: the weights have not moved since they generated, so this pass's own.
    ref_log_probs: Tensor | None = None
    weights: Tensor | PendingWeights | None = None
    # Set when `old_log_probs` are the engine's; correction then happens here, against the current policy.
    bypass: RolloutCorrectionConfig | None = None
    bypass_normaliser: float = 1.0

    def __call__(self, responses: Sequence[int], scores: TokenLogProbs) -> tuple[Tensor, dict[str, Tensor]]:
        config, totals, log_probs = self.config, self.totals, scores.log_probs

        def own(whole: Tensor) -> Tensor:
            return _rows(whole, responses, like=log_probs)

        mask = policy_mask = own(self.mask)
        old = log_probs.detach() if self.old_log_probs is None else own(self.old_log_probs)
        weights = own(self.weights) if isinstance(self.weights, Tensor) else 1.0
        if isinstance(self.weights, PendingWeights):
            weights = correction.bounded_weights(old - own(self.weights.engine_log_probs), mask, self.weights.config)
        if self.bypass is not None:
            gaps = log_probs.detach() - old
            policy_mask = correction.kept_tokens(gaps, mask, self.bypass)
            # Any other loss has this ratio in it already.
            if self.bypass.rollout_is and self.bypass.loss_type == "reinforce":
                weights = correction.bounded_weights(gaps, mask, self.bypass) / self.bypass_normaliser

        losses, reported = self._token_losses(LossInput(log_probs, old, own(self.advantages), policy_mask))
        never = torch.zeros_like(mask)
        reported = {"pg_clipfrac": never, "pg_clipfrac_lower": never, "ppo_kl": old - log_probs, **reported}
        metrics = {name: totals.mean_share(values, policy_mask) for name, values in reported.items()}

        mode = "seq-mean-token-mean" if config.policy_loss.loss_mode == "sapo" else config.loss_agg_mode
        loss = metrics["pg_loss"] = totals.loss_share(weights * losses, policy_mask, mode)
        if config.entropy_coeff:
            loss = loss - config.entropy_coeff * totals.loss_share(scores.entropy, mask, config.loss_agg_mode)
        if config.use_kl_loss:
            assert self.ref_log_probs is not None
            kl = estimate_kl(log_probs, own(self.ref_log_probs), config.kl_loss_type)
            metrics["kl_loss"] = totals.loss_share(kl, mask, config.loss_agg_mode)
            loss = loss + config.kl_loss_coef * metrics["kl_loss"]
        return loss, metrics

    def _token_losses(self, inputs: LossInput) -> TokenLosses:
        name = self.config.policy_loss.loss_mode
        function = reinforce if self.bypass and self.bypass.loss_type == "reinforce" else find_policy_loss(name)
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
class ValueObjective:
    clip_range: float
    mode: str
    totals: Totals
    mask: Tensor  # After rejection.
    old_values: Tensor
    returns: Tensor

    def __call__(self, responses: Sequence[int], output: TokenValues) -> tuple[Tensor, dict[str, Tensor]]:
        values = output.values
        mask, old_values, returns = (
            _rows(whole, responses, values) for whole in (self.mask, self.old_values, self.returns)
        )
        losses, reported = clipped_value_loss(values, old_values, returns, self.clip_range)
        loss = self.totals.loss_share(losses, mask, self.mode)
        metrics = {
            name: self.totals.mean_share(value, mask) for name, value in {**reported, "vpred_mean": values}.items()
        }
        return loss, {**metrics, "vf_loss": loss}


def _rows(whole: Tensor, responses: Sequence[int], like: Tensor) -> Tensor:
    return whole[list(responses), : like.shape[1]].to(like.device)
