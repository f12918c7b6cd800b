"""The advantage estimators. Tensors are float64 [groups x n, tokens], one group after another, unless stated."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from conf.algorithm_schema import AlgorithmConfig
from conf.errors import RunFailure
from trainer.algorithms.user_functions import load_with_kwargs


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
    # [groups, n] by name: each reward's own score, and each further number that one returned. An entry is NaN where
    # the reward did not apply, or the response is left out. Of the built-in estimators, only `gdpo` gets these.
    scores: Mapping[str, Tensor] = field(default_factory=dict)
    reward_weights: Mapping[str, float] = field(default_factory=dict)  # The `scores` that make up the total score.
    columns: Sequence[Mapping[str, Any]] = ()  # For a user's estimator: each group's row, without its media.
    step_totals: Tensor | None = None  # [responses], if these groups are only a part of the step's batch

    @property
    def counted(self) -> Tensor:
        """Which responses are not left out, as bool [groups, n]."""
        return torch.ones_like(self.totals, dtype=torch.bool) if self.left_out is None else ~self.left_out

    @property
    def batch_totals(self) -> Tensor:
        """The totals of all the step's responses that are not left out, as [responses]."""
        return self.totals[self.counted] if self.step_totals is None else self.step_totals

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

    def __call__(
        self, inputs: AdvantageInput, config: AlgorithmConfig, **kwargs: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        result, mask = self.estimator(inputs, config, **kwargs), inputs.mask
        advantages, means = result[0] if isinstance(result, tuple) else result, None
        if config.whiten_over == "responses":
            means = (advantages.where(mask, 0).sum(dim=1) / mask.sum(dim=1))[mask.any(dim=1)]
        whitened = whiten(advantages, mask, means)
        return (whitened, result[1]) if isinstance(result, tuple) else whitened


def grpo(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    """Subtracts the group's mean reward, and by default divides by the group's standard deviation."""
    advantages = _minus_group_mean(inputs.totals)
    if config.norm_adv_by_std_in_grpo:
        advantages = advantages / _reward_scale(inputs, config)
    return inputs.spread(advantages)


def rloo(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    """Subtracts the mean reward of the group's other responses."""
    counts = inputs.counts
    advantages = _minus_group_mean(inputs.totals) * counts / (counts - 1).clamp(min=1)
    return inputs.spread(advantages / _reward_scale(inputs, config) if config.scale_rewards else advantages)


def grpo_passk(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    """Gives a group's best response its lead over the second best, and the others nothing."""
    advantages = torch.zeros_like(inputs.totals)
    if inputs.group_size > 1:
        totals, places = inputs.totals.masked_fill(~inputs.counted, -math.inf).topk(2, dim=1)
        advantages.scatter_(1, places[:, :1], (totals[:, :1] - totals[:, 1:]).where(inputs.counts > 1, 0))
    return inputs.spread(advantages / _reward_scale(inputs, config) if config.norm_adv_by_std_in_grpo else advantages)


def opo(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    """Subtracts the group's mean reward, in which each response weighs as much as it has tokens."""
    return inputs.spread(_minus_weighted_mean(inputs.totals, inputs.mask.sum(dim=1).view_as(inputs.totals)))


def gpg(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    """Subtracts the group's mean reward, and divides by the share of the step's responses that have a reward."""
    totals = inputs.batch_totals
    return inputs.spread(_minus_group_mean(inputs.totals) * len(totals) / totals.count_nonzero().clamp(min=1))


@Whitened
def gdpo(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor:
    """Normalizes each reward in its group as `grpo` does, and then adds them up with their weights."""
    weights, advantages = inputs.reward_weights, torch.zeros_like(inputs.totals)
    if keys := config.gdpo_reward_keys:
        weights = dict(zip(keys, config.gdpo_reward_weights or [1.0] * len(keys), strict=True))
    for name in filter(inputs.scores.__contains__, weights):
        applies = ~inputs.scores[name].isnan()
        centred = _minus_weighted_mean(inputs.scores[name].nan_to_num(), applies) * applies
        if config.norm_adv_by_std_in_grpo:
            centred /= _deviation(centred, applies.sum(dim=1, keepdim=True)) + config.std_epsilon
        advantages += weights[name] * centred
    return inputs.spread(advantages)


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


# Apart from whitening and `batch_totals`, each of these treats every group independently. The driver relies on that.
BUILT_IN: dict[str, Estimator] = {
    "grpo": grpo,
    "rloo": rloo,
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": reinforce_plus_plus_baseline,
    "remax": remax,
    "gae": gae,
    "gdpo": gdpo,
    "grpo_passk": grpo_passk,
    "opo": opo,
    "gpg": gpg,
    "grpo_vectorized": grpo,
    "rloo_vectorized": rloo,
}


def find_estimator(name: str, kwargs: Mapping[str, Any] | None = None) -> Estimator:
    """Returns the built-in estimator with that name, or imports the user's and binds its keyword arguments."""
    key = "algorithm.adv_estimator"
    return BUILT_IN.get(name) or load_with_kwargs(name, key, kwargs, f"{key}_kwargs")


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


def whiten(values: Tensor, mask: Tensor, population: Tensor | None = None) -> Tensor:
    """Scales the unmasked values, of any shape, to mean 0 and variance 1, and sets the others to 0.

    If the flat `population` is given, the mean and the variance are taken from that instead.
    """
    population = values[mask] if population is None else population.clone()
    if len(population) < 2:
        return torch.zeros_like(values)
    first = population[0].item()  # As in `_minus_group_mean`, equal values must give exactly zero.
    mean = population.sub_(first).mean()
    scale = (population.sub_(mean).var() + 1e-8).sqrt()
    return (values - first).sub_(mean).div_(scale).masked_fill_(~mask, 0)


def _reward_scale(inputs: AdvantageInput, config: AlgorithmConfig) -> Tensor | float:
    """Returns the deviation of each group's totals, [groups, 1], or of the step's, with `std_epsilon` added."""
    if config.scale_rewards == "batch":
        totals = inputs.batch_totals
        return (totals.std() if len(totals) > 1 else 1) + config.std_epsilon
    return _deviation(_minus_group_mean(inputs.totals), inputs.counts) + config.std_epsilon


def _deviation(centred: Tensor, counts: Tensor) -> Tensor | float:
    """Returns each group's sample deviation from [groups, n]. As in verl, that of a group of one counts as 1."""
    if centred.shape[1] == 1:
        return 1.0
    return (centred.square().sum(dim=1, keepdim=True) / (counts - 1).clamp(min=1)).sqrt()


def _minus_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Like `_minus_group_mean`, with an integer or bool weight for each of [groups, n]."""
    if values.shape[1] == 1:
        return values
    offsets = values - values.gather(1, weights.long().argmax(dim=1, keepdim=True))
    return offsets - (offsets * weights).sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True).clamp(min=1)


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
