"""The advantage estimators. Tensors are float64 [groups x n, tokens], one group after another, unless stated."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conf.algorithm_schema import AlgorithmConfig
from conf.errors import RunFailure
from workers.user_code import load_import_path


@dataclass(frozen=True)
class AdvantageInput:
    """What an advantage estimator is given. A user's estimator gets the whole batch, padded to its longest response.

    A response that is left out keeps its row. All its tokens are masked, and its total is the mean of the group's
    other totals, so that it does not move the group's mean.
    """

    rewards: Tensor  # The score on each response's last token, minus any KL penalty on every token.
    mask: Tensor  # bool: the tokens that rejection sampling accepted
    group_size: int
    values: Tensor | None = None  # The critic's values, for `gae`.
    baselines: Tensor | None = None  # [groups]: the score of each prompt's greedy response, for `remax`
    left_out: Tensor | None = None  # bool [groups, n]. None means that no response is.

    @property
    def counts(self) -> Tensor:
        """The number of each group's responses that are not left out, as [groups, 1]."""
        sizes = torch.full_like(self.totals[:, :1], self.group_size)
        return sizes if self.left_out is None else sizes - self.left_out.sum(dim=1, keepdim=True)

    @property
    def totals(self) -> Tensor:
        """The sum of each response's rewards, rejected tokens included, as [groups, n]."""
        return self.rewards.sum(dim=1).view(-1, self.group_size)

    def spread(self, per_response: Tensor) -> Tensor:
        """Copies one number for each response to all of that response's unmasked tokens."""
        return per_response.reshape(-1, 1) * self.mask


# An estimator returns advantages, or advantages and returns.
Estimator = Callable[[AdvantageInput, AlgorithmConfig], Tensor | tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Whitened:
    """Decorates an estimator, so that its advantages are scaled to mean 0 and variance 1 over the whole batch.

    The two steps are kept apart, so that the driver can run the first on a few groups at a time.
    """

    estimator: Estimator

    def __call__(self, inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor | tuple[Tensor, Tensor]:
        result = self.estimator(inputs, config)
        return (whiten(result[0], inputs.mask), result[1]) if isinstance(result, tuple) else whiten(result, inputs.mask)


def grpo(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    """Subtracts the group's mean reward, and by default divides by the group's standard deviation."""
    advantages = _minus_group_mean(inputs.totals)
    if config.norm_adv_by_std_in_grpo:
        variance = advantages.square().sum(dim=1, keepdim=True) / (inputs.counts - 1).clamp(min=1)
        advantages = advantages / ((variance.sqrt() if inputs.group_size > 1 else 1) + config.std_epsilon)
    return inputs.spread(advantages)


def rloo(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    """Subtracts the mean reward of the group's other responses."""
    counts = inputs.counts
    return inputs.spread(_minus_group_mean(inputs.totals) * counts / (counts - 1).clamp(min=1))


@Whitened
def reinforce_plus_plus(inputs: AdvantageInput, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Takes each token's discounted return as its advantage."""
    returns = _discounted_sums(inputs.rewards, inputs.mask, config.gamma)
    return returns, returns


@Whitened
def reinforce_plus_plus_baseline(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    """Subtracts the group's mean reward."""
    return inputs.spread(_minus_group_mean(inputs.totals))


def remax(inputs: AdvantageInput, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Subtracts the score of the prompt's greedy response from each token's return."""
    assert inputs.baselines is not None
    returns = _discounted_sums(inputs.rewards, inputs.mask, 1.0)
    return returns - inputs.spread(inputs.baselines.repeat_interleave(inputs.group_size)), returns


@Whitened
def gae(inputs: AdvantageInput, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Computes generalized advantage estimates from the critic's values, skipping masked tokens."""
    assert inputs.values is not None
    # With a discount of 0 this is the value at the first unmasked token after each one.
    next_values = _discounted_sums(inputs.values, inputs.mask, 0.0).roll(-1, dims=1)
    next_values[:, -1] = 0
    errors = inputs.rewards + config.gamma * next_values - inputs.values
    advantages = _discounted_sums(errors, inputs.mask, config.gamma * config.lam)
    return advantages, advantages + inputs.values


# Apart from whitening, each of these treats every group independently. The driver relies on that.
BUILT_IN: dict[str, Estimator] = {
    "grpo": grpo,
    "rloo": rloo,
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": reinforce_plus_plus_baseline,
    "remax": remax,
    "gae": gae,
}


def find_estimator(name: str) -> Estimator:
    """Returns the built-in estimator with that name, or imports the user's."""
    return BUILT_IN.get(name) or load_import_path(name, "algorithm.adv_estimator")


def estimate(estimator: Estimator, inputs: AdvantageInput, config: AlgorithmConfig) -> tuple[Tensor, Tensor | None]:
    """Calls an estimator, and checks its result. Returns the advantages and any returns, zero where masked."""
    result = estimator(inputs, config)
    tensors = result if isinstance(result, tuple) else (result,)
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.shape != inputs.mask.shape:
            raise RunFailure(
                f"{config.adv_estimator} returned {getattr(tensor, 'shape', type(tensor))}. It must return one "
                f"advantage a token, {list(inputs.mask.shape)}; `inputs.spread` makes that from one a response."
            )
    advantages, returns = result if isinstance(result, tuple) else (result, None)
    return advantages.where(inputs.mask, 0), None if returns is None else returns.where(inputs.mask, 0)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Scales the unmasked values, of any shape, to mean 0 and variance 1, and sets the others to 0."""
    if mask.sum() < 2:
        return torch.zeros_like(values)
    centred = _minus_group_mean(values[mask][None])[0]
    return torch.zeros_like(values).masked_scatter_(mask, centred.div_((centred.var() + 1e-8).sqrt()))


def _minus_group_mean(totals: Tensor) -> Tensor:
    """Subtracts each group's mean from [groups, n]. As in verl, the mean of a group of one counts as 0."""
    if totals.shape[1] == 1:
        return totals
    # Measured from the first reward, a tie is exactly zero, with no residue for a small divisor to magnify.
    offsets = totals - totals[:, :1]
    return offsets.sub_(offsets.mean(dim=1, keepdim=True))


def _discounted_sums(terms: Tensor, mask: Tensor, discount: float) -> Tensor:
    """Sums the discounted terms from each token to the end. A masked token adds nothing and does not discount."""
    sums, factors = terms.where(mask, 0), torch.ones_like(terms).masked_fill_(mask, discount)
    # A parallel scan: each round doubles the number of tokens that every sum covers.
    span = 1
    while span < terms.shape[1]:
        sums[:, :-span] += factors[:, :-span] * sums[:, span:]
        factors[:, :-span] = factors[:, :-span] * factors[:, span:]
        span *= 2
    return sums
