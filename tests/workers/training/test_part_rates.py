"""`optim.vit_lr` and `optim.aligner_lr`."""

import pytest

from tests.support.comparison import assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.megatron_runs import OPTIMIZER, layout, needs_megatron, with_gradients
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, RANKS
from tests.support.samples import RECORDS, write_adapter

RATES = {f"{ACTOR}.optim.vit_lr": 2e-4, f"{ACTOR}.optim.aligner_lr": 3e-3}
SETTINGS = Settings(part_rates={"vision": 2e-4, "aligner": 3e-3})
exhaustive = pytest.mark.exhaustive


@pytest.mark.slow
def test_each_part_follows_the_schedule_at_its_own_rate(train, checkpoint):
    class Decaying(Oracle):
        def step(self, lines):
            updates = super().step(lines)
            for group in self.actor.optimizer.param_groups:
                group["lr"] /= 2
            return updates

    run = train({**RATES, f"{ACTOR}.optim.lr_scheduler_type": "linear", "trainer.total_training_steps": 2})
    assert_run_equals_oracle(run, Decaying(checkpoint(), RECORDS, SETTINGS))


@exhaustive
@pytest.mark.parametrize(
    ("changes", "uses_lora"),
    [
        ({RANKS: 2}, True),
        pytest.param(layout(2, pp=2), False, marks=needs_megatron),
        pytest.param(layout(2), True, marks=needs_megatron),
        pytest.param({**layout(1), f"{OPTIMIZER}.optimizer_cpu_offload": True}, False, marks=needs_megatron),
    ],
    ids=["fsdp2_lora", "megatron_pipeline", "megatron_lora", "megatron_offload"],
)
def test_rates_under_other_layouts(train, checkpoint, tmp_path, changes, uses_lora):
    adapter = write_adapter(tmp_path / "adapter", checkpoint(), "all") if uses_lora else None
    run = train({**RATES, **changes, f"{MODEL}.lora_adapter_path": adapter, "trainer.save_freq": 1})
    oracle = Oracle(checkpoint(), RECORDS, SETTINGS, adapter=adapter)
    assert_run_equals_oracle(with_gradients(run) if "strategy" in changes else run, oracle)


@exhaustive
def test_the_critic_has_rates_by_part_too(train, checkpoint):
    """Its head starts at zero, so its tower first gets a gradient in the second step, and shows it in the third."""
    critics = {key.replace(ACTOR, "critic"): rate for key, rate in RATES.items()}
    run = train({**RATES, **critics, "algorithm": "ppo", "trainer.total_training_steps": 3})
    assert_run_equals_oracle(
        run, Oracle(checkpoint(), RECORDS, Settings(estimator="gae", part_rates=SETTINGS.part_rates))
    )


def test_a_rate_for_a_frozen_part_is_refused(refused):
    message = refused({**RATES, f"{MODEL}.freeze": "[vision]"})
    assert "vit_lr is set, but the actor's vision part does not train" in message and "aligner_lr" not in message
