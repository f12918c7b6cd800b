import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from conf.actor_schema import ActorConfig, PolicyLossConfig
from conf.algorithm_schema import AGGREGATIONS, KL_ESTIMATORS, KLControlConfig, RolloutCorrectionConfig
from tests.support import formulas
from tests.support.batches import padded, ragged, random_samples
from trainer.algorithms.kl import KLController, estimate_kl
from trainer.algorithms.loss_aggregation import LossNormalizer
from trainer.algorithms.losses import LossInput, find_policy_loss
from trainer.algorithms.objective import PolicyObjective, ValueObjective
from trainer.algorithms.token_ranking import high_covariance_tokens, high_entropy_tokens
from workers.batch import TokenLogProbs, TokenValues

LOSSES = ("vanilla", "gspo", "cispo", "sapo", "geo_mean", "dppo_tv", "dppo_kl", "gpg", "clip_cov", "kl_cov")


def actor_config(loss="vanilla", mode="token-mean", kl_type="k3"):
    config = ActorConfig(policy_loss=PolicyLossConfig(loss), loss_agg_mode=mode, kl_loss_type=kl_type)
    config.clip_ratio_low, config.clip_ratio_high, config.clip_ratio_c = 0.1, 0.3, 1.6
    config.tau_pos, config.tau_neg = 0.7, 1.9
    config.use_kl_loss, config.kl_loss_coef, config.entropy_coeff = True, 0.2, 0.05
    config.policy_loss.kl_cov_ratio, config.policy_loss.clip_cov_ratio, config.policy_loss.clip_cov_lb = 0.2, 1, 0.1
    return config


def plain_settings(loss="vanilla", mode="token-mean", **more):
    clips = {"clip_low": 0.1, "clip_high": 0.3, "clip_c": 1.6, "tau": (0.7, 1.9)}
    clips |= {"covariance_share": 0.2 if loss == "kl_cov" else 1, "covariance_bounds": (0.1, 5)}
    return formulas.Settings(loss=loss, aggregation=mode, kl_coef=0.2, entropy_coeff=0.05, **clips, **more)


def normalizer_of(samples):
    return LossNormalizer.count(ragged(samples, "real"), ragged(samples, "mask"), length_scale=8)


def policy_objective(samples, config, **more):
    arrays = [ragged(samples, name) for name in ("mask", "advantages", "old", "ref", "weights")]
    masks, advantages, old = arrays[:3]
    if config.top_entropy_quantile < 1:
        more["high_entropy"] = high_entropy_tokens(ragged(samples, "old_entropy"), masks, config.top_entropy_quantile)
    if config.policy_loss.loss_mode.endswith("_cov"):
        more["high_covariance"] = high_covariance_tokens(advantages, old, masks, config.policy_loss, seed=[0])
    return PolicyObjective(config, normalizer_of(samples), *arrays, **more)


def evaluate(objective, samples, kind, names, split=None):
    """Loss, metrics and per-sample gradients, fed a micro-batch at a time as a worker would."""
    loss, metrics, gradients = 0, {}, {}
    for responses in split or [range(len(samples))]:
        inputs = [padded([samples[index] for index in responses], name).requires_grad_() for name in names]
        share, shares = objective.select(responses)(kind(*inputs))
        share.backward()
        loss += share.item()
        metrics = {name: metrics.get(name, 0) + value.item() for name, value in shares.items()}
        for place, index in enumerate(responses):
            length = len(samples[index]["mask"])
            assert all(not tensor.grad[place, length:].any() for tensor in inputs)
            gradients[id(samples[index])] = [
                value for tensor in inputs for value in tensor.grad[place, :length].tolist()
            ]
    return loss, metrics, gradients


def assert_equals_formula(objective, samples, settings):
    loss, _, gradients = evaluate(objective, samples, TokenLogProbs, ("log_probs", "entropy"))
    tokens, expected = sum(len(sample["mask"]) for sample in samples), 0
    formulas.rank_tokens(settings, samples)
    for sample in samples:
        both = torch.tensor([sample["log_probs"], sample["entropy"]], dtype=torch.float64, requires_grad=True)
        share = formulas.response_loss(settings, sample, *both, tokens, len(samples)) + 0 * both.sum()
        share.backward()
        expected += share.item()
        assert gradients[id(sample)] == pytest.approx(both.grad.flatten().tolist(), abs=1e-8)
    assert loss == pytest.approx(expected, abs=1e-7)


def test_without_a_dual_clip_the_loss_has_no_ceiling():
    samples, config, settings = random_samples(seed=3, groups=8), actor_config(), plain_settings()
    _, metrics, _ = evaluate(policy_objective(samples, config), samples, TokenLogProbs, ("log_probs", "entropy"))
    assert metrics["pg_clipfrac_lower"] > 0
    config.clip_ratio_c, settings.clip_c = None, math.inf
    assert_equals_formula(policy_objective(samples, config), samples, settings)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("mode", AGGREGATIONS)
def test_each_loss_and_aggregation_equals_the_plain_formula(loss, mode):
    samples = random_samples(seed=3, groups=8)
    assert not all(any(sample["mask"]) for sample in samples)
    assert_equals_formula(policy_objective(samples, actor_config(loss, mode)), samples, plain_settings(loss, mode))


@pytest.mark.parametrize("loss", ["dppo_tv", "dppo_kl"])
def test_dppo_on_likely_tokens_equals_the_plain_formula(loss):
    """An unlikely token never leaves the trust region."""
    samples, chance = random_samples(seed=3, groups=12), random.Random(0)
    for sample, name in itertools.product(samples, ("log_probs", "old")):
        sample[name] = [math.log(chance.uniform(0.05, 0.99)) for _ in sample[name]]
    objective = policy_objective(samples, actor_config(loss))
    _, metrics, _ = evaluate(objective, samples, TokenLogProbs, ("log_probs", "entropy"))
    assert min(metrics["pg_clipfrac"], metrics["pg_clipfrac_lower"]) > 0.05
    assert_equals_formula(objective, samples, plain_settings(loss))


# The actor's keys, and the same for the plain formulas.
OPTIONS = [
    ({"top_entropy_quantile": 0.3}, {"entropy_share": 0.3}),
    ({"off_policy_sequence_mask_delta": 0.1}, {"off_policy_delta": 0.1}),
    (
        {"off_policy_sequence_mask_delta": 0.1, "off_policy_sequence_mask_source": "rollout"},
        {"off_policy_delta": 0.1, "off_policy_source": "ref"},  # Any other log-probs will do for the engine's.
    ),
    ({"use_unbiased_kl": True}, {"weighted_kl": True}),
]


@pytest.mark.parametrize(("keys", "settings"), OPTIONS, ids=str)
@pytest.mark.parametrize(("loss", "mode"), [("vanilla", "token-mean"), ("sapo", "seq-mean-token-mean")])
def test_each_option_equals_the_plain_formula_under_any_split(keys, settings, loss, mode):
    samples, names = random_samples(seed=3, groups=8), ("log_probs", "entropy")
    plain = policy_objective(samples, actor_config(loss, mode))
    objective = policy_objective(samples, replace(plain.config, **keys), rollout_log_probs=ragged(samples, "ref"))
    assert_equals_formula(objective, samples, plain_settings(loss, mode, **settings))
    whole = evaluate(objective, samples, TokenLogProbs, names)
    assert whole[2] != evaluate(plain, samples, TokenLogProbs, names)[2]
    split = evaluate(objective, samples, TokenLogProbs, names, [range(5), [5], range(6, 24)])
    torch.testing.assert_close(split, whole, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        # The log-ratios are 0.1 and ln 3, which is clipped at 0.3.
        ("geo_mean", [-2 * math.exp(0.2)] * 2),
        # The second probability rose by 0.4. The binary KL of that is 0.2 ln(1/3) + 0.8 ln 2 = 0.335.
        ("dppo_tv", [-2 * math.exp(0.1) * (math.log(0.5) + 0.1), 0]),
        ("dppo_kl", [-2 * math.exp(0.1) * (math.log(0.5) + 0.1), 0]),
        ("clip_cov", [0, -2 * 1.3]),
        ("kl_cov", [-2 * math.exp(0.1) + 0.01, -6 + 0.1 * math.log(3)]),
    ],
)
def test_worked_losses(loss, expected):
    old, both = torch.tensor([[0.5, 0.2]]).double().log(), torch.ones(1, 2).bool()
    inputs = LossInput(old + torch.tensor([0.1, math.log(3)]), old, 2.0 * both, both, chosen=both)
    result = find_policy_loss(loss)(inputs, actor_config(loss))
    assert (result[0] if isinstance(result, tuple) else result)[0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("kind", KL_ESTIMATORS)
def test_each_kl_estimator_equals_the_plain_formula(kind):
    samples = random_samples(seed=4, rejected=0)
    samples[0]["ref"][0], samples[1]["ref"][0] = 30, -40  # Past both clamps.
    assert_equals_formula(policy_objective(samples, actor_config(kl_type=kind)), samples, plain_settings(kl_type=kind))


@pytest.mark.parametrize("loss", ["vanilla", "gspo", "reinforce"])
def test_bypass_corrects_against_the_current_policy_in_the_policy_term_only(loss):
    samples = [{**sample, "weights": [1.0] * len(sample["mask"])} for sample in random_samples(seed=5, rejected=0)]
    bypass = RolloutCorrectionConfig("token", 1.5, False, "token_k1", "0.6_1.6", True, "ppo_clip")
    if loss == "reinforce":
        bypass.loss_type = loss
    objective = policy_objective(
        samples,
        actor_config("vanilla" if loss == "reinforce" else loss),
        correction=bypass,
        rollout_log_probs=ragged(samples, "old"),
    )
    correction = {"weight_level": "token", "weight_bounds": (None, 1.5), "rejection": [("token_k1", 0.6, 1.6)]}
    assert_equals_formula(objective, samples, plain_settings(loss, bypass=True, **correction))


@pytest.mark.parametrize("mode", AGGREGATIONS)
def test_the_value_loss_equals_the_plain_formula(mode):
    samples, settings = random_samples(seed=6), formulas.Settings(aggregation=mode, value_clip=0.4)
    arrays = [ragged(samples, name) for name in ("mask", "values", "returns")]
    loss, metrics, gradients = evaluate(
        ValueObjective(0.4, mode, normalizer_of(samples), *arrays), samples, TokenValues, ["gaps"]
    )
    tokens, expected, clipped = sum(len(sample["mask"]) for sample in samples), 0, []
    for sample in samples:
        values = torch.tensor(sample["gaps"], dtype=torch.float64, requires_grad=True)
        kept = [
            numbers
            for *numbers, is_kept in zip(values, sample["values"], sample["returns"], sample["mask"], strict=True)
            if is_kept
        ]
        terms = [formulas.value_loss(settings, *numbers) for numbers in kept]
        clipped += [
            bool(term > (value - target) ** 2 / 2) for term, (value, _, target) in zip(terms, kept, strict=True)
        ]
        share = formulas.aggregate(settings, terms, tokens, len(samples)) + 0 * values.sum()
        share.backward()
        expected += share.item()
        assert gradients[id(sample)] == pytest.approx(values.grad.tolist(), abs=1e-8)
    assert loss == pytest.approx(expected, abs=1e-7)
    assert 0 < metrics["vf_clipfrac"] == pytest.approx(sum(clipped) / len(clipped))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [*LOSSES, "value"])
@pytest.mark.parametrize("mode", AGGREGATIONS)
def test_nothing_depends_on_the_split_or_on_the_order_of_groups(loss, mode):
    def result(samples, split=None):
        if loss != "value":
            objective = policy_objective(samples, actor_config(loss, mode))
            return evaluate(objective, samples, TokenLogProbs, ("log_probs", "entropy"), split)
        arrays = [ragged(samples, name) for name in ("mask", "values", "returns")]
        return evaluate(
            ValueObjective(0.4, mode, normalizer_of(samples), *arrays), samples, TokenValues, ["gaps"], split
        )

    for seed in range(10 if loss in (*LOSSES[:4], "value") else 2):
        chance, samples = random.Random(seed), random_samples(seed)
        shuffled = [sample for group in chance.sample(range(4), 4) for sample in samples if sample["group"] == group]
        cuts = [0, *sorted(chance.sample(range(1, 12), chance.randint(1, 11))), 12]
        whole, split = result(samples), result(shuffled, list(map(range, cuts, cuts[1:])))
        torch.testing.assert_close(split, whole, rtol=0, atol=1e-12)


@pytest.mark.parametrize("split", [[[0, 1]], [[0], [1]]])
def test_the_token_mean_is_over_the_whole_mini_batch(split):
    """A mean per micro-batch would give 0."""
    samples = [
        {"real": [True] * length, "mask": [True] * length, "advantages": [sign] * length, "old": [0] * length}
        for length, sign in ((1, 1), (3, -1))
    ]
    objective = PolicyObjective(
        ActorConfig(), normalizer_of(samples), *(ragged(samples, name) for name in ("mask", "advantages", "old"))
    )
    loss, _, gradients = evaluate(objective, samples, lambda own: TokenLogProbs(own, own), ["old"], split)
    assert loss == 0.5
    assert list(gradients.values()) == [[-0.25], [0.25] * 3]


def test_clip_metrics_count_kept_tokens():
    ratios, signs = [1.5, 1.0, 0.5, 2.0, 1.2, 9.0], [1, 1, -1, -1, -1, 1]
    sample = {"real": [True] * 6, "mask": [True] * 5 + [False], "advantages": signs, "old": [0] * 6}
    sample |= {"log_probs": list(map(math.log, ratios)), "ref": [0] * 6, "entropy": [0] * 6, "weights": [1] * 6}

    def metrics(loss):
        return evaluate(
            policy_objective([sample], actor_config(loss)), [sample], TokenLogProbs, ("log_probs", "entropy")
        )[1]

    assert (metrics("vanilla")["pg_clipfrac"], metrics("vanilla")["pg_clipfrac_lower"]) == pytest.approx((2 / 5, 1 / 5))
    assert metrics("vanilla")["pg_loss"] == pytest.approx((-1.3 - 1 + 0.9 + 1.6 + 1.2) / 6)
    assert metrics("vanilla")["ppo_kl"] == pytest.approx(-math.log(1.5 * 0.5 * 2 * 1.2) / 5)
    assert (metrics("cispo")["pg_clipfrac"], metrics("sapo")["pg_clipfrac"]) == pytest.approx((3 / 5, 0))


@pytest.mark.parametrize("loss", LOSSES)
def test_no_advantage_gives_no_gradient_even_at_an_extreme_ratio(loss):
    """What the skipping of groups relies on."""
    log_probs = torch.tensor([[-90.0, -0.1, -2.0]], requires_grad=True)
    inputs = LossInput(log_probs, torch.tensor([[-1.0, -200.0, -2.0]]), torch.zeros(1, 3), torch.ones(1, 3).bool())
    result = find_policy_loss(loss)(replace(inputs, chosen=~inputs.mask), ActorConfig())
    losses = result[0] if isinstance(result, tuple) else result
    assert not losses.any()
    assert not torch.autograd.grad(losses.sum(), log_probs)[0].any()


def test_worked_kl_values():
    values = {
        kind: estimate_kl(torch.tensor(-1.5), torch.tensor(-1.0), kind).item() for kind in ("k1", "abs", "k2", "k3")
    }
    assert values == pytest.approx({"k1": -0.5, "abs": 0.5, "k2": 0.125, "k3": 0.14872127})


@pytest.mark.parametrize(
    ("kind", "target", "factor"),
    [("fixed", 0.1, 1), ("adaptive", 0.1, 1.04), ("adaptive", 0.4 / 0.9, 0.98), ("adaptive", 9, 0.96)],
)
def test_kl_in_reward(kind, target, factor):
    controller = KLController(KLControlConfig(kind, kl_coef=0.5, target_kl=target, horizon=10), "kl")
    old, mask = np.array([[0.2, 0.4], [0.5, 7.0]]), np.array([[True, True], [True, False]])
    penalties, metrics = controller.penalties(old, np.zeros((2, 2)), mask)
    assert np.concatenate(penalties).tolist() == pytest.approx([0.1, 0.2, 0.25, 0])
    assert metrics == pytest.approx({"reward_kl_penalty": (0.3 + 0.5) / 2, "reward_kl_penalty_coeff": 0.5})
    assert controller.coefficient == pytest.approx(0.5 * factor)
