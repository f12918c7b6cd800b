"""From rewards to advantages. Tensors are float64 [groups x n, tokens], group after group, unless stated."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conf.algorithm_schema import AlgorithmConfig
from conf.errors import RunFailure
from workers.user_code import load_import_path


@dataclass(frozen=True)
class AdvantageInput:
    rewards: Tensor  # The score on each response's last token, less any KL penalty on every token.
    mask: Tensor  # bool, after rejection
    group_size: int
    values: Tensor | None = None  # The critic's, for `gae`.
    baselines: Tensor | None = None  # [groups]: each greedy response's score, for `remax`.

    @property
    def totals(self) -> Tensor:
        """[groups, n]: each response's whole reward, rejected or not."""
        return self.rewards.sum(dim=1).view(-1, self.group_size)

    def spread(self, per_response: Tensor) -> Tensor:
        return per_response.reshape(-1, 1) * self.mask


# Gives advantages, or advantages and returns.
Estimator = Callable[[AdvantageInput, AlgorithmConfig], Tensor | tuple[Tensor, Tensor]]


def grpo(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    advantages = _centred(inputs.totals)
    if config.norm_adv_by_std_in_grpo:
        deviation = advantages.std(dim=1, keepdim=True) if inputs.group_size > 1 else 1
        advantages = advantages / (deviation + config.std_epsilon)
    return inputs.spread(advantages)


def rloo(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    return inputs.spread(_centred(inputs.totals) * inputs.group_size / max(inputs.group_size - 1, 1))


def reinforce_plus_plus(inputs: AdvantageInput, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    returns = _discounted_sums(inputs.rewards, inputs.mask, config.gamma)
    return _whitened(returns, inputs.mask), returns


def reinforce_plus_plus_baseline(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    return _whitened(inputs.spread(_centred(inputs.totals)), inputs.mask)


def remax(inputs: AdvantageInput, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    assert inputs.baselines is not None
    returns = _discounted_sums(inputs.rewards, inputs.mask, 1.0)
    return returns - inputs.spread(inputs.baselines.repeat_interleave(inputs.group_size)), returns


def gae(inputs: AdvantageInput, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    assert inputs.values is not None
    # The value at the first unmasked token after each one.
    next_values = _discounted_sums(inputs.values, inputs.mask, 0.0).roll(-1, dims=1)
    next_values[:, -1] = 0
    errors = inputs.rewards + config.gamma * next_values - inputs.values
    advantages = _discounted_sums(errors, inputs.mask, config.gamma * config.lam)
    return _whitened(advantages, inputs.mask), advantages + inputs.values


_BUILT_IN: dict[str, Estimator] = {
    estimator.__name__: estimator
    for estimator in (grpo, rloo, reinforce_plus_plus, reinforce_plus_plus_baseline, remax, gae)
}


def find_estimator(name: str) -> Estimator:
    return _BUILT_IN.get(name) or load_import_path(name, "algorithm.adv_estimator")


def estimate(inputs: AdvantageInput, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Advantages and returns, zero where masked."""
    result = find_estimator(config.adv_estimator)(inputs, config)
    advantages, returns = result if isinstance(result, tuple) else (result, result)
    for tensor in (advantages, returns):
        if not isinstance(tensor, Tensor) or tensor.shape != inputs.mask.shape:
            raise RunFailure(
                f"{config.adv_estimator} returned {getattr(tensor, 'shape', type(tensor))}. It must return one "
                f"advantage a token, {list(inputs.mask.shape)}; `inputs.spread` makes that from one a response."
            )
    return advantages.where(inputs.mask, 0), returns.where(inputs.mask, 0)


def _centred(totals: Tensor) -> Tensor:
    """[groups, n] less each group's mean, which for a group of one is 0."""
    if totals.shape[1] == 1:
        return totals
    # Measured from the first reward, a tie is exactly zero, with no residue for a small divisor to magnify.
    offsets = totals - totals[:, :1]
    return offsets - offsets.mean(dim=1, keepdim=True)


def _whitened(values: Tensor, mask: Tensor) -> Tensor:
    if mask.sum() < 2:
        return torch.zeros_like(values)
    centred = _centred(values[mask][None])[0]
    return torch.zeros_like(values).masked_scatter(mask, centred / (centred.var() + 1e-8).sqrt())


def _discounted_sums(terms: Tensor, mask: Tensor, discount: float) -> Tensor:
    """From each token to the end. A masked token adds nothing and does not discount."""
    sums, running = torch.empty_like(terms), torch.zeros_like(terms[:, 0])
    for token in reversed(range(terms.shape[1])):
        sums[:, token] = running = torch.where(mask[:, token], terms[:, token] + discount * running, running)
    return sums
