import itertools

import numpy as np
import pytest

from trainer.report import significance
from trainer.report.significance import LEVEL, holm, measure_gap, sign_flip_p, student_p


def share_found(seeds, shift=0.0, spread=0.0, rows=601, responses=1, trials=400):
    """Rows differ in difficulty. A shift of 0.14 is 0.05 in accuracy, and a spread of 0.06 is 0.02 between seeds."""
    chance, found = np.random.default_rng(1), 0
    for _ in range(trials):
        ease, sides = chance.normal(size=(rows, 1)), []
        for count, own in zip(seeds, (0, shift), strict=True):
            skill = own + spread * chance.normal(size=(count, 1, 1)) + 0.35 * chance.normal(size=(rows, 1))
            sides.append((ease + skill + 0.35 * chance.normal(size=(count, rows, responses)) > 0).mean(axis=2))
        found += measure_gap(*sides).p < LEVEL
    return found / trials


@pytest.fixture
def few_draws(monkeypatch):
    monkeypatch.setattr(significance, "_DRAWS", 250)


@pytest.mark.parametrize(
    "case",
    [
        {"seeds": (1, 1)},
        {"seeds": (1, 1), "rows": 8},
        {"seeds": (1, 1), "rows": 100, "responses": 4},
        {"seeds": (2, 2), "spread": 0.15},
        {"seeds": (3, 3), "spread": 0.06},
    ],
    ids=str,
)
def test_noise_is_seldom_called_real(few_draws, case):
    assert share_found(**case, trials=2000) <= 0.07  # With two seeds the test is only approximate.


def test_a_real_gap_is_found(few_draws):
    assert share_found((1, 1), shift=0.14) > 0.65
    assert share_found((3, 3), shift=0.14, spread=0.03) > 0.65
    assert share_found((1, 1), shift=0.3, trials=100) > 0.97


def test_single_runs_cannot_see_the_spread_between_seeds():
    assert share_found((1, 1), spread=0.06) > 0.2


def test_mcnemars_values():
    assert sign_flip_p(np.array([1.0] * 9 + [-1] + [0] * 50)) == 22 / 1024
    assert sign_flip_p(np.array([0.9] * 5)) == 0.0625
    assert sign_flip_p(np.array([1.0, -1])) == sign_flip_p(np.zeros(9)) == 1
    assert sign_flip_p(np.array([1.0] * 10_100 + [-1] * 9_900)) == pytest.approx(0.1594, abs=1e-3)


@pytest.mark.parametrize(("rows", "tolerance"), [(9, 0), (16, 0.01)])
def test_other_scores_are_held_against_every_assignment_of_signs(rows, tolerance):
    gaps = np.random.default_rng(0).normal(0.3, size=rows)
    sums = np.array(list(itertools.product((1, -1), repeat=rows))) @ gaps
    assert sign_flip_p(gaps) == pytest.approx((abs(sums) >= abs(gaps.sum()) - 1e-12).mean(), abs=tolerance)


def test_rounding_is_no_gap():
    assert measure_gap(np.full((1, 50), 0.3), np.full((3, 50), 0.1 + 0.2)).p == 1


@pytest.mark.parametrize(("t", "freedom"), [(12.706, 1), (4.303, 2), (-2.228, 10), (1.960, 100_000)])
def test_students_table(t, freedom):
    assert student_p(t, freedom) == pytest.approx(0.05, abs=1e-4)


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
