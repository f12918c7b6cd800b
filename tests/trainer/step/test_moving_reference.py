"""`ref.sync_ref_model`. The KL term's gradient shows the oracle where the run's reference is."""

import pytest
import torch

from tests.support.comparison import assert_run_equals_oracle, assert_same_run
from tests.support.formulas import Settings
from tests.support.megatron_runs import layout, needs_megatron, stored, with_gradients
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT, stopped_after
from tests.support.samples import RECORDS

REF, STEPS = "actor_rollout_ref.ref", "trainer.total_training_steps"
KL = {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.5, "trainer.save_freq": 1, f"{ROLLOUT}.n": 2}
MOVING = {**KL, f"{REF}.sync_ref_model": True, f"{REF}.ref_model_sync_steps": 2, STEPS: 3}
MOVING[f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"] = 0.1
exhaustive = pytest.mark.exhaustive


class MovingOracle(Oracle):
    def step(self, lines):
        updates = super().step(lines)
        if lines[0]["step"] % 2 == 0:
            with torch.no_grad():
                for own, actors in zip(self.reference.parameters(), self.model.parameters(), strict=True):
                    own.copy_(0.6 * actors + 0.4 * own)
        return updates


def assert_moves_as_the_oracle(run, oracle):
    assert_run_equals_oracle(run, oracle)
    assert not (run.folder / "global_step_1" / "ref").exists()
    saved = stored(run.folder / "global_step_3" / "ref", "model.")
    torch.testing.assert_close(saved, dict(oracle.reference.named_parameters()), rtol=0, atol=1e-6)


@pytest.mark.slow
def test_the_reference_moves_and_is_resumed(train, checkpoint, tmp_path):
    unbroken = train(MOVING)
    assert_moves_as_the_oracle(unbroken, MovingOracle(checkpoint(), RECORDS, Settings(kl_coef=0.5)))
    assert_same_run(train(MOVING, into=stopped_after(2, unbroken, tmp_path / "stopped")), unbroken)


@exhaustive
@pytest.mark.parametrize(
    ("changes", "freeze"),
    [
        ({RANKS: 2, f"{REF}.fsdp_config.param_offload": True, f"{ACTOR}.fsdp_config.param_offload": True}, ()),
        ({f"{MODEL}.freeze": "[vision]"}, ("vision",)),
        pytest.param({**layout(2, tp=2), f"{REF}.megatron.param_offload": True}, (), marks=needs_megatron),
        pytest.param({**layout(2, pp=2), f"{REF}.strategy": "fsdp2"}, (), marks=needs_megatron),
    ],
    ids=["two_ranks", "cached_tower", "megatron", "megatron_to_fsdp2"],
)
def test_it_moves_under_any_layout(train, checkpoint, tmp_path, changes, freeze):
    run, oracle = train(MOVING | changes), MovingOracle(checkpoint(), RECORDS, Settings(kl_coef=0.5, freeze=freeze))
    assert_moves_as_the_oracle(with_gradients(run) if "strategy" in changes else run, oracle)
    assert_same_run(train(MOVING | changes, into=stopped_after(2, run, tmp_path / "stopped")), run)


@exhaustive
def test_a_checkpoint_without_a_reference_resumes_with_the_pretrained_one(train, tmp_path):
    fixed = train({**KL, STEPS: 3})
    resumed = train({**MOVING, f"{REF}.ref_model_mixup_alpha": 1}, into=stopped_after(1, fixed, tmp_path / "stopped"))
    first, second = ([record["actor/kl_loss"] for record in run.metrics] for run in (fixed, resumed))
    assert first[:2] == second[:2] and second[2] < 1e-8 < first[2]
