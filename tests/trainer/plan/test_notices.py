import pytest

from tests.support.configs import compose_quickly
from tests.support.runs import ROLLOUT, as_arguments
from tests.support.samples import record, write_records
from trainer.plan.notices import notices
from trainer.step.sampling_params import validation_sampling
from workers.reward.registry import resolve_rewards

QUIET = {"device": "cpu", "trainer.save_freq": 5, "trainer.test_freq": 5}
OWN_DATA = {"data.train_files": "/elsewhere/charts.parquet"}
FILTER = {"algorithm": "dapo", "algorithm.filter_groups.metric": "seq_final_reward"}


def config_and_notices(settings):
    (config,) = compose_quickly(as_arguments(QUIET | settings))
    return config, list(notices(config, resolve_rewards(config.reward), rows=None))


def assert_notices(found, expected):
    assert len(found) == len(expected), found
    assert all(part in line and "\n" not in line for line, part in zip(found, expected, strict=True)), found


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, []),
        (OWN_DATA, ["The reward is geo3k"]),
        ({**OWN_DATA, "reward": "math"}, []),
        ({"data.train_files": "/elsewhere/Geo3K/train.parquet"}, []),
        ({"trainer.save_freq": 0}, ["trainer.save_freq is not set"]),
        ({"trainer.save_freq": -1, "trainer.test_freq": -1, "trainer.val_only": True}, []),
        ({"trainer.test_freq": -1}, ["only before the first step and after the last"]),
        ({"trainer.test_freq": -1, "trainer.val_before_train": False}, ["at no step"]),
        ({"trainer.test_freq": -1, "data.val_files": "[]", f"{ROLLOUT}.val_kwargs.n": 8}, []),
        (FILTER, []),
        ({**FILTER, "algorithm.use_kl_in_reward": True}, ["before the KL penalty"]),
    ],
)
def test_each_notice_has_its_own_cause(settings, expected):
    assert_notices(config_and_notices(settings)[1], expected)


@pytest.mark.parametrize(
    ("keys", "temperature", "expected"),
    [
        ({"n": 8}, 0, ["8 responses are identical"]),
        ({"n": 8, "temperature": 0.7}, 0.7, []),
        ({"temperature": 1.0}, 1, []),
        ({"n": 8, "do_sample": True}, 1, []),
        ({"n": 2, "do_sample": True, "temperature": 0}, 0, ["2 responses are identical"]),
        ({"n": 4, "do_sample": True, "top_k": 1}, 1, ["4 responses are identical"]),
        ({"do_sample": False, "temperature": 0.7}, 0, ["verl samples"]),
        ({"n": 4, "top_p": 0.7}, 0, ["4 responses are identical", "ignores its temperature, top_k, top_p and min_p"]),
    ],
)
def test_validation_samples_or_says_that_it_does_not(keys, temperature, expected):
    config, found = config_and_notices({f"{ROLLOUT}.val_kwargs.{key}": value for key, value in keys.items()})
    assert validation_sampling(config).temperature == temperature
    assert_notices(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "count"), [("charts", 3), ("hiyouga/geometry3k", 2)])
def test_the_plan_and_the_runs_checks_show_them(plan, check, one_step, tmp_path, caplog, source, count):
    file = write_records(tmp_path / "rows.parquet", [record("Question", source=source)] * 4)
    settings = {"reward.custom_reward_function.path": None, "data.val_files": file, "reward.timeout_s": None}
    check(file, settings)
    warned = [item.message for item in caplog.records if item.name.endswith("preflight")]
    assert len(warned) == count
    settings |= {"device": "cpu", "data.train_files": file, "trainer.save_freq": -1, "trainer.test_freq": -1}
    shown = " ".join(plan(one_step | settings).section("Warnings").split())
    assert all(line in shown for line in warned)
