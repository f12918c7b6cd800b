"""The RL formulas once more, a token at a time in plain float64, with none of the product's code.

A sample is a dict: `group`, and per-token lists `rewards`, `mask`, `gaps` (trainer less engine) and `values`.
"""

import math
import statistics
from dataclasses import dataclass

import torch


@dataclass
class Settings:
    temperature: float = 1.0
    freeze: tuple = ()
    lr: float = 1e-3
    betas: tuple = (0.9, 0.999)
    weight_decay: float = 0.01
    clip_grad: float = 1.0
    mini_batch_prompts: int = 256
    epochs: int = 1
    estimator: str = "grpo"
    divide_by_deviation: bool = True
    gamma: float = 1.0
    lam: float = 1.0
    loss: str = "vanilla"
    aggregation: str = "token-mean"
    length_scale: float = 8
    clip_low: float = 0.2
    clip_high: float = 0.2
    clip_c: float = 3.0
    tau: tuple = (1.0, 1.05)
    entropy_coeff: float = 0.0
    kl_coef: float = 0.0
    kl_type: str = "k3"
    reward_kl_coef: float = 0.0
    weight_level: str | None = None
    weight_bounds: tuple = (None, 2.0)
    normalise: bool = False
    rejection: tuple = ()  # Of (mode, low, high); the bounds of k1 are ratios.
    bypass: bool = False
    value_clip: float = 0.5


def clamp(value, low, high):
    return low if value < low else high if value > high else value


def stop_gradient(value):
    return value.item() if isinstance(value, torch.Tensor) else value


def exp(value):
    return value.exp() if isinstance(value, torch.Tensor) else math.exp(value)


def kl(log_prob, ref, kind):
    gap = log_prob - ref
    if kind.endswith("+"):
        return gap * gap / 2 - stop_gradient(gap * gap / 2) + stop_gradient(kl(log_prob, ref, kind[:-1]))
    if kind in ("k3", "low_var_kl"):
        bounded = clamp(-gap, -20, 20)
        return clamp(exp(bounded) - bounded - 1, -10, 10)
    return {"kl": gap, "k1": gap, "abs": abs(gap), "mse": gap * gap / 2, "k2": gap * gap / 2}[kind]


def policy_loss(settings, log_prob, old, advantage, response_gap):
    """`response_gap` is the response's mean of log-prob less old, without gradient."""
    ratio = exp(clamp(log_prob - old, -20, 20))
    low, high = 1 - settings.clip_low, 1 + settings.clip_high
    if settings.loss == "reinforce":
        return -advantage * log_prob
    if settings.loss == "cispo":
        return -clamp(stop_gradient(ratio), low, high) * advantage * log_prob
    if settings.loss == "sapo":
        tau = settings.tau[0] if advantage > 0 else settings.tau[1]
        return -advantage * 4 / tau / (1 + exp(-tau * (ratio - 1)))
    ceiling = settings.clip_c
    if settings.loss == "gspo":
        ratio, ceiling = exp(clamp(log_prob - stop_gradient(log_prob) + response_gap, -math.inf, 10)), math.inf
    return -advantage * (clamp(ratio, 0, high) if advantage >= 0 else clamp(ratio, low, ceiling))


def aggregate(settings, terms, tokens, responses, mode=None):
    """One response's share. `terms` are those of its kept tokens; `tokens` is the count before rejection."""
    divisor = {
        "token-mean": tokens,
        "token-sum": 1,
        "seq-mean-token-sum": responses,
        "seq-mean-token-mean": responses * (len(terms) + 1e-8),
        "seq-mean-token-sum-norm": responses * settings.length_scale,
    }[mode or settings.aggregation]
    return sum(terms) / divisor


def response_loss(settings, sample, log_probs, entropy, tokens, responses):
    """`sample` also has `old`, `advantages` and `weights`, and `ref` under a KL term."""
    kept = policy_kept = [token for token, is_kept in enumerate(sample["mask"]) if is_kept]
    weights = sample["weights"]
    if settings.bypass:
        gaps = [stop_gradient(log_prob) - old for log_prob, old in zip(log_probs, sample["old"], strict=True)]
        policy_kept = [token for token in kept if survivors(settings, gaps)[token]]
        if settings.loss == "reinforce":
            weights = [weight / sample["normaliser"] for weight in bounded_weights(settings, gaps)]
    gap = sum(stop_gradient(log_probs[token]) - sample["old"][token] for token in policy_kept) / max(
        len(policy_kept), 1
    )
    terms = [
        weights[token] * policy_loss(settings, log_probs[token], sample["old"][token], sample["advantages"][token], gap)
        for token in policy_kept
    ]
    loss = aggregate(settings, terms, tokens, responses, "seq-mean-token-mean" if settings.loss == "sapo" else None)
    others = [-settings.entropy_coeff * entropy[token] for token in kept]
    if settings.kl_coef:
        others = [
            other + settings.kl_coef * kl(log_probs[token], sample["ref"][token], settings.kl_type)
            for other, token in zip(others, kept, strict=True)
        ]
    return loss + aggregate(settings, others, tokens, responses)


def value_loss(settings, value, old_value, target):
    held = clamp(value, old_value - settings.value_clip, old_value + settings.value_clip)
    return max((value - target) ** 2, (held - target) ** 2) / 2


def bounded_weights(settings, gaps):
    if settings.weight_level is None:
        return [1.0] * len(gaps)
    raw = [math.exp(clamp(gap if settings.weight_level == "token" else sum(gaps), -20, 20)) for gap in gaps]
    low, high = settings.weight_bounds
    return [min(weight, high) if low is None else weight * (low <= weight <= high) for weight in raw]


def normaliser(settings, all_gaps):
    weights = [bounded_weights(settings, gaps) for gaps in all_gaps]
    counted = [weight for own in weights for weight in (own if settings.weight_level == "token" else own[:1])]
    mean = statistics.fmean(counted)
    return mean if settings.normalise and mean > 1e-8 else 1.0


def survivors(settings, gaps):
    alive = [True] * len(gaps)
    for mode, low, high in settings.rejection:
        bounded = [clamp(gap, -20, 20) for gap in gaps]
        values = [{"1": -gap, "2": gap * gap / 2, "3": math.exp(gap) - 1 - gap}[mode[-1]] for gap in bounded]
        if mode.startswith("seq"):
            values = [{"sum": sum, "mean": statistics.fmean, "max": max}[mode.split("_")[1]](values)] * len(gaps)
        for token, value in enumerate(values):
            alive[token] &= math.log(low) <= value <= math.log(high) if mode.endswith("k1") else value <= high
    return alive


def fill_advantages(settings, samples):
    """Sets each sample's `advantages` and `returns`, which count only where its mask holds."""
    for sample in samples:
        totals = [sum(other["rewards"]) for other in samples if other["group"] == sample["group"]]
        total, size = sum(sample["rewards"]), len(totals)
        mean, deviation = (statistics.mean(totals), statistics.stdev(totals)) if size > 1 else (0, 1)
        is_last_left = size == 1 and sample.get("generated", 1) > 1  # The group's other responses were left out.
        mean = total if is_last_left else mean
        kept = [token for token, is_kept in enumerate(sample["mask"]) if is_kept]
        sample["advantages"], sample["returns"] = [0.0] * len(sample["mask"]), [0.0] * len(sample["mask"])
        for place, token in enumerate(kept):
            later = kept[place:]
            if settings.estimator == "grpo":
                advantage = target = (total - mean) / (deviation + 1e-6 if settings.divide_by_deviation else 1)
            elif settings.estimator == "rloo":
                advantage = target = 0 if is_last_left else total - (sum(totals) - total) / max(size - 1, 1)
            elif settings.estimator == "reinforce_plus_plus_baseline":
                advantage = target = total - mean
            elif settings.estimator == "reinforce_plus_plus":
                advantage = target = sum(settings.gamma**k * sample["rewards"][at] for k, at in enumerate(later))
            elif settings.estimator == "remax":
                target = sum(sample["rewards"][at] for at in later)
                advantage = target - sample["baseline"]
            else:
                values = [sample["values"][at] for at in later] + [0]
                errors = [
                    sample["rewards"][at] + settings.gamma * values[k + 1] - values[k] for k, at in enumerate(later)
                ]
                advantage = sum((settings.gamma * settings.lam) ** k * error for k, error in enumerate(errors))
                target = advantage + values[0]
            sample["advantages"][token], sample["returns"][token] = advantage, target
    if settings.estimator in ("gae", "reinforce_plus_plus", "reinforce_plus_plus_baseline"):
        pool = [
            value
            for sample in samples
            for value, is_kept in zip(sample["advantages"], sample["mask"], strict=True)
            if is_kept
        ]
        mean, scale = statistics.mean(pool), math.sqrt(statistics.variance(pool) + 1e-8)
        for sample in samples:
            sample["advantages"] = [
                (value - mean) / scale * is_kept
                for value, is_kept in zip(sample["advantages"], sample["mask"], strict=True)
            ]
            if settings.estimator == "reinforce_plus_plus_baseline":
                sample["returns"] = sample["advantages"]
