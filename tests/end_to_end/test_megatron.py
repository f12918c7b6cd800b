"""Megatron through Ray. CI runs a case of test_engines.py in its place."""

import pytest

from tests.support.comparison import assert_run_equals_oracle
from tests.support.megatron_runs import layout, needs_megatron, with_gradients
from tests.support.oracle import Oracle
from tests.support.processes import assert_all_ended, staying_on_loopback, workers_of
from tests.support.runs import ACTOR, MODEL, Run, as_arguments, command
from tests.support.samples import RECORDS


@needs_megatron
@pytest.mark.exhaustive
def test_a_step_equals_the_oracle_on_loopback_and_in_megatrons_environment(one_step, checkpoint, tmp_path):
    (tmp_path / "loss.py").write_text(
        """
import os
from trainer.algorithms.losses import find_policy_loss

def checking(inputs, config):
    assert os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    return find_policy_loss("vanilla")(inputs, config)
"""
    )
    folder = checkpoint("tiny_qwen3vl_moe")
    settings = {"device": "cpu", **one_step, **layout(2, tp=2, ep=2), f"{MODEL}.path": folder, "trainer.save_freq": 1}
    settings |= {"trainer.default_local_dir": "run", "trainer.rollout_data_dir": "run/rollouts"}
    with staying_on_loopback(tmp_path) as strace:
        arguments = as_arguments({**settings, f"{ACTOR}.policy_loss.loss_mode": "loss.py:checking"})
        result = command(*arguments, prefix=strace, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert_run_equals_oracle(with_gradients(Run(tmp_path / "run")), Oracle(folder, RECORDS))
    assert_all_ended(workers_of(tmp_path / "run"))
