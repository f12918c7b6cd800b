from statistics import fmean

import pytest

from tests.support.distillation import taught_by
from tests.support.runs import ROLLOUT, Run, as_arguments, command


@pytest.mark.exhaustive
def test_the_real_model_moves_towards_its_teacher(tmp_path):
    """Each step has new pictures, and its divergence is measured before its update."""
    settings = taught_by("HuggingFaceTB/SmolVLM-500M-Instruct", loss_mode="jsd", jsd_beta=1, use_task_rewards=False)
    settings |= {f"{ROLLOUT}.n": 2, "trainer.total_training_steps": 12, "trainer.default_local_dir": tmp_path}
    settings |= {"data.val_files": "[]", "trainer.executor": "inline"}
    result = command("recipe=quickstart", "device=cpu", *as_arguments(settings))
    assert result.returncode == 0, result.stderr
    divergences = [record["distillation/loss"] for record in Run(tmp_path).metrics]
    assert fmean(divergences[-4:]) < fmean(divergences[:4])
