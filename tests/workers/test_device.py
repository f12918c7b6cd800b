import pytest
import torch

from tests.support.comparison import flat
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL
from tests.support.samples import EACH_FAMILY, RECORDS
from trainer.arguments import compose_runs

HAS_GPU = torch.cuda.is_available()


def test_auto_takes_what_is_here():
    (config,) = compose_runs([])
    assert config.trainer.device == ("cuda" if HAS_GPU else "cpu")


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_an_absent_gpu_is_refused(refused):
    assert "no GPU here. Use device=cpu" in refused({"device": "gpu"})


@pytest.mark.parametrize("family", EACH_FAMILY)
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.skipif(not HAS_GPU, reason="no GPU"))])
def test_bf16_compute_stays_near_the_fp32_oracle(train, checkpoint, family, device, monkeypatch):
    """On a CPU this runs the accelerators' mixed precision, which CPU jobs never use. bf16 keeps 8 bits."""
    changes = {f"{MODEL}.path": checkpoint(family), f"{MODEL}.freeze": "[vision]", f"{ACTOR}.use_kl_loss": True}
    run = train({"device": device, **changes})
    (update,) = Oracle(checkpoint(family), RECORDS, Settings(freeze=("vision",), kl_coef=0.001)).step(run.rollouts())
    engine = torch.tensor([value for line in run.rollouts() for value in line["rollout_log_probs"]])
    assert 1e-4 < (engine - torch.cat(update.log_probs)).abs().mean() < 0.1
    actual, expected = (flat(gradients, update.gradients).cpu() for gradients in (run.gradients[0], update.gradients))
    assert torch.cosine_similarity(actual, expected, dim=0) > 0.95
    assert {weight.dtype for weight in run.weights().values()} == {torch.float32}
