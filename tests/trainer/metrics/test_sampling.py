import itertools
from statistics import fmean

import pytest

from trainer.metrics.sampling import majority_vote, pass_at_k, vote_of
from trainer.metrics.validation import RowResult, validation_metrics


@pytest.mark.parametrize("right", range(7))
def test_pass_at_k_is_the_share_of_subsets_with_a_right_response(right):
    values = [1.0] * right + [0.9] * (6 - right)
    for k in range(1, 7):
        subsets = itertools.combinations(values, k)
        assert pass_at_k(values, k) == pytest.approx(fmean(1.0 in subset for subset in subsets))


@pytest.mark.parametrize(
    ("replies", "chance"),
    [
        ({"So \\boxed{7}.": 1, "<think>\\boxed{8}</think> The answer is 7.": 1, "\\boxed{8}": 0}, 1),
        ({"\\boxed{7}": 1, "<answer>X + 1</answer>": 0, "\\boxed{x+1}": 0}, 0),
        ({"7": 1, "8": 0, "9": 0}, 1 / 3),
        ({"<think>Well": 0, "<think>Hm": 0, "7": 1}, 1),
        ({"<think>Well": 0}, 0),
    ],
)
def test_majority_vote(replies, chance):
    assert majority_vote((vote_of(text), value) for text, value in replies.items()) == pytest.approx(chance)


def test_validation_reports_each_k_and_the_vote_without_the_responses_that_are_left_out():
    rows = {"aabcd": [1, 1, 0, 0, 0], "abbcc": [1, None, None, None, 0]}
    results = [
        RowResult("set", 0, "", "", [""] * 5, {"acc": values, "reward": values}, False, list(votes))
        for votes, values in rows.items()
    ]
    core = {name: value for name, value in validation_metrics(results).items() if name.startswith("val-core")}
    expected = {"mean@5": 0.45, "pass@1": 0.45, "pass@2": 0.85, "pass@4": 1, "pass@5": 1, "maj@5": 0.75}
    assert core == pytest.approx({f"val-core/set/acc/{name}": value for name, value in expected.items()})
