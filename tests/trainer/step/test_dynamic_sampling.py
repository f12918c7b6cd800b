"""What the filter counts as a tie."""

import pytest

from conf.reward_schema import OverlongBufferConfig, RewardShapingConfig
from trainer.experience import Reward, Rollout, Sample
from trainer.rewards.shaping import apply_overlong_penalty
from trainer.step.dynamic_sampling import is_tied
from workers.batch import Response


def scored_group(scores):
    """The responses have 1, 2, ... tokens. One whose score is None is left out."""
    samples = [Sample(Response.sampled([0] * length, [0.0] * length, ())) for length in range(1, len(scores) + 1)]
    for sample, score in zip(samples, scores, strict=True):
        failed = Reward(0.5, failed=True, left_out=True)
        sample.reward = failed if score is None else Reward(score, {"math": score}, {"acc": float(score == 1)})
    return Rollout(None, None, samples)


@pytest.mark.parametrize("score", [0, 1, -1, 0.1])
@pytest.mark.parametrize(
    ("metric", "ties"),
    [
        ("score", True),
        ("acc", True),
        ("math", True),
        ("reward", False),
        ("seq_reward", False),
        ("seq_final_reward", False),
    ],
)
def test_which_metrics_see_the_overlong_penalty(score, metric, ties):
    group = scored_group([score] * 4)
    apply_overlong_penalty(group.samples, RewardShapingConfig(OverlongBufferConfig(enable=True, len=7)), 7)
    assert is_tied(group, metric) == ties


@pytest.mark.parametrize("metric", ["reward", "score", "seq_final_reward", "acc"])
@pytest.mark.parametrize(
    ("scores", "ties"),
    [([1, None, 1], True), ([None, 1], True), ([None, None], True), ([0, None, 1], False), ([1], False)],
)
def test_a_left_out_response_breaks_no_tie(metric, scores, ties):
    assert is_tied(scored_group(scores), metric) == ties
