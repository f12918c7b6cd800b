import pytest

from conf.actor_schema import OptimConfig
from tests.support.runs import ACTOR
from trainer.algorithms.schedule import learning_rate


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 2, 2, 2, 2, 2]),
        ({"lr_warmup_steps": 4}, [0, 0.5, 1, 1.5, 2, 2]),
        ({"lr_warmup_steps_ratio": 0.34}, [0, 1, 2, 2, 2, 2]),
        ({"lr_warmup_steps": 3, "lr_scheduler_type": "cosine"}, [0, 2 / 3, 4 / 3, 2, 1.5, 0.5]),
        ({"lr_warmup_steps": 3, "lr_scheduler_type": "cosine", "min_lr_ratio": 0.5}, [0, 2 / 3, 4 / 3, 2, 1.75, 1.25]),
        ({"lr_warmup_steps": 2, "lr_scheduler_type": "linear"}, [0, 1, 2, 1.5, 1, 0.5]),
    ],
)
def test_schedules(settings, expected):
    config = OptimConfig(lr=2, **settings)
    assert [learning_rate(config, step, total_steps=6) for step in range(1, 7)] == pytest.approx(expected)


@pytest.mark.slow
def test_the_schedule_moves_once_a_step_and_reaches_the_optimizer(train):
    changes = {f"{ACTOR}.optim.lr_warmup_steps": 2, f"{ACTOR}.ppo_mini_batch_size": 2, f"{ACTOR}.use_kl_loss": True}
    first, second = train({**changes, "trainer.total_training_steps": 2}).metrics
    assert (first["actor/lr"], second["actor/lr"]) == (0, 5e-4)
    assert first["actor/kl_loss"] < 1e-9 < second["actor/kl_loss"]
