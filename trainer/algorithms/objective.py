"""The actor's loss for one mini-batch, as the function of log-probs that its workers are handed."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from conf.schema import ActorConfig
from trainer.algorithms.kl import low_variance_kl
from trainer.algorithms.losses import clipped_loss
from workers.batch import TokenScores


@dataclass(frozen=True)
class PolicyObjective:
    """Tensors are [responses of the mini-batch, longest]."""

    config: ActorConfig
    mask: Tensor
    advantages: Tensor
    old_log_probs: Tensor
    ref_log_probs: Tensor | None
    total_tokens: int

    def __call__(self, responses: Sequence[int], scores: TokenScores) -> tuple[Tensor, dict[str, Tensor]]:
        log_probs = scores.log_probs

        def own(whole: Tensor) -> Tensor:
            return whole[list(responses), : log_probs.shape[1]].to(log_probs.device)

        mask, old_log_probs = own(self.mask), own(self.old_log_probs)

        def share(per_token: Tensor) -> Tensor:
            return (per_token * mask).sum() / self.total_tokens

        token_losses, indicators = clipped_loss(log_probs, old_log_probs, own(self.advantages), self.config)
        metrics = {name: share(indicator) for name, indicator in indicators.items()}
        metrics["ppo_kl"] = share(old_log_probs - log_probs)
        loss = metrics["pg_loss"] = share(token_losses)
        if self.config.entropy_coeff:
            loss = loss - self.config.entropy_coeff * share(scores.entropy)
        if self.ref_log_probs is not None:
            metrics["kl_loss"] = share(low_variance_kl(log_probs, own(self.ref_log_probs)))
            loss = loss + self.config.kl_loss_coef * metrics["kl_loss"]
        return loss, {**metrics, "loss": loss}
