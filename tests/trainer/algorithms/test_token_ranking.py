import numpy as np
import pytest

from conf.actor_schema import PolicyLossConfig
from trainer.algorithms.token_ranking import high_covariance_tokens, high_entropy_tokens


def arrays(*lists):
    return [np.array(values) for values in lists]


MASKS = arrays([True, False, True], [True, True])


def test_the_entropy_quantile_is_over_the_unmasked_tokens_of_all_responses():
    kept = high_entropy_tokens(arrays([1.0, 9, 2], [4.0, 3]), MASKS, share=0.5)
    assert [own.tolist() for own in kept] == [[False, False, False], [True, True]]
    assert MASKS[0].tolist() == [True, False, True]


def test_entropies_that_differ_by_rounding_are_kept_together():
    kept = high_entropy_tokens(arrays([2.9999998, 9, 1], [3.0, 4]), MASKS, share=0.5)
    assert [own.tolist() for own in kept] == [[True, False, False], [True, True]]


@pytest.mark.parametrize(("share", "expected"), [(0.0002, [0, 0, 0, 0, 1]), (0.6, [1, 0, 0, 0, 1])])
def test_kl_cov_takes_the_largest_covariances(share, expected):
    # The means are 0 and -3, so the covariances are 2, -1, -2 and 3.
    advantages, log_probs = arrays([1.0, 50, 1], [-1.0, -1]), arrays([-1.0, 0, -4], [-1.0, -6])
    chosen = high_covariance_tokens(advantages, log_probs, MASKS, PolicyLossConfig("kl_cov", kl_cov_ratio=share), [0])
    assert np.concatenate(chosen).tolist() == expected


def test_clip_cov_draws_its_share_from_the_tokens_within_its_bounds():
    values, config = np.linspace(-3, 3, 201), PolicyLossConfig("clip_cov", clip_cov_ratio=0.1)
    first, again, other = (
        high_covariance_tokens([values], [values], [np.ones(201, bool)], config, [seed])[0] for seed in (0, 0, 1)
    )
    assert first.tolist() == again.tolist() != other.tolist()
    assert first.sum() == other.sum() == 20
    assert all(1 < value**2 < 5 for value in values[first | other])


@pytest.mark.parametrize("loss", ["clip_cov", "kl_cov"])
def test_a_mini_batch_without_unmasked_tokens_has_none_to_choose(loss):
    values, masks = arrays([1.0, 2]), arrays([False, False])
    assert not high_entropy_tokens(values, masks, 0.2)[0].any()
    assert not high_covariance_tokens(values, values, masks, PolicyLossConfig(loss), [0])[0].any()
