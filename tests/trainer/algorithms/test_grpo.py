import statistics

import pytest
import torch

from conf.schema import ActorConfig, OptimConfig
from tests.support.runs import ACTOR
from trainer.algorithms.advantages import grpo_advantages
from trainer.algorithms.objective import PolicyObjective
from trainer.algorithms.schedule import learning_rate
from workers.batch import TokenScores


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("score", [0.9, 0.1, 1 / 3, 1e9 + 0.1])
def test_a_tied_group_gets_exactly_zero(score, dtype):
    """Pitfall 20."""
    assert grpo_advantages(torch.full((1, 7), score, dtype=dtype)).tolist() == [[0.0] * 7]


@pytest.mark.parametrize("scores", [[0.35] * 7 + [0.95], [1, 0, 0, 0]])
def test_other_groups_equal_float64(scores):
    expected = [(score - statistics.mean(scores)) / (statistics.stdev(scores) + 1e-6) for score in scores]
    assert grpo_advantages(torch.tensor([scores], dtype=torch.float64))[0].tolist() == pytest.approx(
        expected, abs=1e-12
    )


def test_a_group_of_one_keeps_its_score():
    assert grpo_advantages(torch.tensor([[0.5]])).item() == pytest.approx(0.5 / (1 + 1e-6), abs=1e-12)


@pytest.mark.parametrize("split", [[[0, 1]], [[0], [1]]])
def test_the_token_mean_is_over_the_whole_mini_batch(split):
    """Pitfall 19: a mean per micro-batch would give 0."""
    mask = torch.tensor([[True, False, False], [True, True, True]])
    log_probs = torch.zeros(2, 3, requires_grad=True)
    objective = PolicyObjective(ActorConfig(), mask, torch.tensor([[1.0], [-1.0]]) * mask, torch.zeros(2, 3), None, 4)
    loss = 0
    for responses in split:
        own = log_probs[responses, : int(mask[responses].sum(dim=1).max())]
        loss = loss + objective(responses, TokenScores(own, torch.zeros_like(own)))[0]
    loss.backward()
    assert loss.item() == 0.5
    assert log_probs.grad.tolist() == [[-0.25, 0, 0], [0.25, 0.25, 0.25]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 2, 2, 2, 2, 2]),
        ({"lr_warmup_steps": 4}, [0, 0.5, 1, 1.5, 2, 2]),
        ({"lr_warmup_steps_ratio": 0.34}, [0, 1, 2, 2, 2, 2]),
        ({"lr_warmup_steps": 3, "lr_scheduler_type": "cosine"}, [0, 2 / 3, 4 / 3, 2, 1.5, 0.5]),
        ({"lr_warmup_steps": 3, "lr_scheduler_type": "cosine", "min_lr_ratio": 0.5}, [0, 2 / 3, 4 / 3, 2, 1.75, 1.25]),
    ],
)
def test_schedules(settings, expected):
    config = OptimConfig(lr=2, **settings)
    assert [learning_rate(config, step, total_steps=6) for step in range(1, 7)] == pytest.approx(expected)


def test_the_schedule_moves_once_a_step_and_reaches_the_optimizer(train):
    changes = {f"{ACTOR}.optim.lr_warmup_steps": 2, f"{ACTOR}.ppo_mini_batch_size": 2, f"{ACTOR}.use_kl_loss": True}
    first, second = train({**changes, "trainer.total_training_steps": 2}).metrics
    assert (first["actor/lr"], second["actor/lr"]) == (0, 5e-4)
    assert first["actor/kl_loss"] < 1e-9 < second["actor/kl_loss"]
