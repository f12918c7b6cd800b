"""The RL formulas once more, a token at a time in plain float64, with none of the product's code.

A sample is a dict: `group`, and per-token lists `rewards`, `mask`, `gaps` (trainer less engine) and `values`.
"""

import itertools
import math
import statistics
from dataclasses import dataclass

import torch


@dataclass
class Settings:
    temperature: float = 1.0
    freeze: tuple = ()
    lr: float = 1e-3
    part_rates: dict | None = None  # The rate of "vision" or "aligner".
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
    scale: str | None = None  # "group" or "batch"
    whiten: bool = False
    whiten_over: str = "tokens"
    reward_weights: dict | None = None  # For `gdpo`, by the names in a sample's `scores`.
    mask_truncated: bool = False
    entropy_share: float = 1.0
    off_policy_delta: float | None = None
    off_policy_source: str = "old"  # A key of the sample.
    weighted_kl: bool = False
    covariance_share: float = 0.0002
    covariance_bounds: tuple = (1, 5)
    covariance_kl_coef: float = 0.1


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


def within_trust_region(settings, log_prob, old, advantage):
    """DPPO's test of one token."""
    now, before = math.exp(log_prob), math.exp(old)
    if settings.loss == "dppo_tv":
        return now - before <= settings.clip_high if advantage > 0 else now - before >= -settings.clip_low
    binary = before * (old - log_prob) + (1 - before) * math.log((1 - before + 1e-8) / (1 - now + 1e-8))
    if advantage > 0:
        return binary <= settings.clip_high or now <= before
    return binary <= settings.clip_low or now >= before


def policy_loss(settings, log_prob, old, advantage, response_gap, is_chosen=False):
    """`response_gap` is the response's mean of log-prob less old, without gradient."""
    ratio = exp(clamp(log_prob - old, -20, 20))
    low, high = 1 - settings.clip_low, 1 + settings.clip_high
    if settings.loss in ("reinforce", "gpg"):
        return -advantage * log_prob
    if settings.loss in ("dppo_tv", "dppo_kl"):
        is_kept = within_trust_region(settings, stop_gradient(log_prob), old, advantage)
        return -advantage * min(stop_gradient(ratio), settings.clip_c) * log_prob * is_kept
    if settings.loss == "kl_cov":
        return -advantage * ratio + is_chosen * settings.covariance_kl_coef * abs(log_prob - old)
    if settings.loss == "clip_cov":
        if ratio > high if advantage > 0 else ratio < low:
            return -advantage * clamp(ratio, low, high)
        return 0 if is_chosen else -advantage * ratio
    if settings.loss == "cispo":
        return -clamp(stop_gradient(ratio), low, high) * advantage * log_prob
    if settings.loss == "sapo":
        tau = settings.tau[0] if advantage > 0 else settings.tau[1]
        return -advantage * 4 / tau / (1 + exp(-tau * (ratio - 1)))
    ceiling = settings.clip_c
    if settings.loss == "gspo":
        ratio, ceiling = exp(clamp(log_prob - stop_gradient(log_prob) + response_gap, -math.inf, 10)), math.inf
    return -advantage * (clamp(ratio, 0, high) if advantage >= 0 else clamp(ratio, low, ceiling))


def geometric_loss(settings, log_probs, olds, advantages, weights):
    """GMPO's loss of one response, from the lists of its kept tokens."""
    gaps = [
        clamp(new - old, -math.inf, settings.clip_high) if advantage > 0 else clamp(new - old, -settings.clip_low, 99)
        for new, old, advantage in zip(log_probs, olds, advantages, strict=True)
        if advantage
    ]
    weight = statistics.geometric_mean(weight + 1e-10 for weight in weights)
    return -statistics.fmean(advantages) * exp(sum(gaps) / len(olds)) * weight


def rank_tokens(settings, samples):
    """Sets `is_uncertain` and `is_chosen` for each token of a mini-batch. `clip_cov` must have room for all."""
    tokens = [(sample, token) for sample in samples for token, is_kept in enumerate(sample["mask"]) if is_kept]
    for sample in samples:
        sample["is_uncertain"], sample["is_chosen"] = [True] * len(sample["mask"]), [False] * len(sample["mask"])
    if settings.entropy_share < 1:
        ranked = sorted(sample["old_entropy"][token] for sample, token in tokens)
        # A quantile lies between two values, and keeps the upper one. Equal entropies differ by rounding.
        lowest_kept = ranked[math.ceil((1 - settings.entropy_share) * (len(ranked) - 1))] * (1 - 5e-6)
        for sample, token in tokens:
            sample["is_uncertain"][token] = sample["old_entropy"][token] >= lowest_kept
    if settings.loss in ("clip_cov", "kl_cov"):
        log_probs = "before" if settings.bypass else "old"
        means = {name: statistics.fmean(own[name][at] for own, at in tokens) for name in ("advantages", log_probs)}

        def covariance(pair):
            return math.prod(pair[0][name][pair[1]] - mean for name, mean in means.items())

        count, (low, high) = max(1, math.floor(settings.covariance_share * len(tokens))), settings.covariance_bounds
        chosen = sorted(tokens, key=covariance)[-count:]
        if settings.loss == "clip_cov":
            chosen = [pair for pair in tokens if low < covariance(pair) < high]
            assert 0 < len(chosen) <= count
        for sample, token in chosen:
            sample["is_chosen"][token] = True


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
    before, delta = sample[settings.off_policy_source], settings.off_policy_delta
    fall = sum(before[token] - stop_gradient(log_probs[token]) for token in policy_kept) / max(len(policy_kept), 1)

    def term(token):
        advantage, is_chosen = sample["advantages"][token], "is_chosen" in sample and sample["is_chosen"][token]
        if settings.entropy_share < 1 and not sample["is_uncertain"][token]:
            return 0
        if delta is not None and advantage < 0 and fall > delta:
            return 0
        return weights[token] * policy_loss(settings, log_probs[token], sample["old"][token], advantage, gap, is_chosen)

    if settings.loss == "geo_mean":
        lists = ([own[at] for at in policy_kept] for own in (log_probs, sample["old"], sample["advantages"], weights))
        loss = geometric_loss(settings, *lists) / responses if policy_kept else 0
    else:
        mode = "seq-mean-token-mean" if settings.loss == "sapo" else None
        loss = aggregate(settings, list(map(term, policy_kept)), tokens, responses, mode)
    others = [-settings.entropy_coeff * entropy[token] for token in kept]
    if settings.kl_coef:
        others = [
            other
            + settings.kl_coef
            * kl(log_probs[token], sample["ref"][token], settings.kl_type)
            * (exp(log_probs[token] - sample["old"][token]) if settings.weighted_kl else 1)
            for other, token in zip(others, kept, strict=True)
        ]
    return loss + aggregate(settings, others, tokens, responses)


def value_loss(settings, value, old_value, target):
    held = clamp(value, old_value - settings.value_clip, old_value + settings.value_clip)
    return max((value - target) ** 2, (held - target) ** 2) / 2


def bounded_weights(settings, gaps):
    if settings.weight_level is None:
        return [1.0] * len(gaps)
    of_response = sum(gaps) / (len(gaps) if settings.weight_level == "geometric" else 1)
    raw = [math.exp(clamp(gap if settings.weight_level == "token" else of_response, -20, 20)) for gap in gaps]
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


def decoupled_advantage(settings, sample, group):
    """GDPO's, before whitening. A sample's `scores` has the rewards that applied to it."""
    advantage = 0
    for name, weight in settings.reward_weights.items():
        values = [other["scores"][name] for other in group if name in other["scores"]]
        if name in sample["scores"] and sample.get("generated", len(group)) == 1:
            advantage += weight * values[0] / (1 + 1e-6)
        elif name in sample["scores"] and len(values) > 1:
            advantage += weight * (sample["scores"][name] - statistics.mean(values)) / (statistics.stdev(values) + 1e-6)
    return advantage


def fill_advantages(settings, samples):
    """Sets each sample's `advantages` and `returns`, which count only where its mask holds."""
    estimator, all_totals = settings.estimator.removesuffix("_vectorized"), [sum(own["rewards"]) for own in samples]
    for sample in samples:
        group = [other for other in samples if other["group"] == sample["group"]]
        totals = [sum(other["rewards"]) for other in group]
        total, size = sum(sample["rewards"]), len(totals)
        mean, deviation = (statistics.mean(totals), statistics.stdev(totals)) if size > 1 else (0, 1)
        is_last_left = size == 1 and sample.get("generated", 1) > 1  # The group's other responses were left out.
        mean = total if is_last_left else mean
        deviation = statistics.stdev(all_totals) if settings.scale == "batch" else deviation
        kept = [token for token, is_kept in enumerate(sample["mask"]) if is_kept]
        sample["advantages"], sample["returns"] = [0.0] * len(sample["mask"]), [0.0] * len(sample["mask"])
        for place, token in enumerate(kept):
            later = kept[place:]
            if estimator == "grpo":
                advantage = target = (total - mean) / (deviation + 1e-6 if settings.divide_by_deviation else 1)
            elif estimator == "rloo":
                advantage = target = 0 if is_last_left else total - (sum(totals) - total) / max(size - 1, 1)
                advantage = target = advantage / (deviation + 1e-6 if settings.scale else 1)
            elif estimator == "grpo_passk":
                lead = total - sorted(totals)[-2] if size > 1 and total == max(totals) else 0
                advantage = target = lead / (deviation + 1e-6 if settings.divide_by_deviation else 1)
            elif estimator == "opo":
                weighted = statistics.fmean(totals, [sum(other["mask"]) for other in group])
                advantage = target = total - (weighted if size > 1 else mean)
            elif estimator == "gpg":
                advantage = target = (total - mean) * len(samples) / max(1, sum(own != 0 for own in all_totals))
            elif estimator == "gdpo":
                advantage = target = decoupled_advantage(settings, sample, group)
            elif estimator == "reinforce_plus_plus_baseline":
                advantage = target = total - mean
            elif estimator == "reinforce_plus_plus":
                advantage = target = sum(settings.gamma**k * sample["rewards"][at] for k, at in enumerate(later))
            elif estimator == "remax":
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
    if settings.whiten or estimator in ("gae", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "gdpo"):
        by_sample = [list(itertools.compress(sample["advantages"], sample["mask"])) for sample in samples]
        pool = [value for values in by_sample for value in values]
        if settings.whiten_over == "responses":
            pool = [statistics.mean(values) for values in by_sample if values]
        mean, scale = statistics.mean(pool), math.sqrt(statistics.variance(pool) + 1e-8)
        for sample in samples:
            sample["advantages"] = [
                (value - mean) / scale * is_kept
                for value, is_kept in zip(sample["advantages"], sample["mask"], strict=True)
            ]
            if estimator not in ("gae", "reinforce_plus_plus", "remax"):
                sample["returns"] = sample["advantages"]
