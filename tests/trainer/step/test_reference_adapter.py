"""RL from an adapter, with that adapter in the reference too."""

import copy

import pytest

from tests.support.comparison import assert_run_equals_oracle
from tests.support.configs import compose_quickly
from tests.support.formulas import Settings
from tests.support.megatron_runs import layout, needs_megatron, with_gradients
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, RANKS, as_arguments
from tests.support.samples import RECORDS, write_adapter
from tests.support.sft import ONE_TURN, sft_job

KL = {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.5}
INCLUDES = {"actor_rollout_ref.ref.include_adapter": True}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({RANKS: 2}, marks=pytest.mark.exhaustive),
        pytest.param({**layout(2, tp=2), "trainer.save_freq": 1}, marks=[pytest.mark.exhaustive, needs_megatron]),
    ],
    ids=["one_rank", "two_ranks", "megatron"],
)
def test_the_reference_keeps_the_adapter_as_it_was(train, checkpoint, tmp_path, changes):
    adapter = write_adapter(tmp_path / "adapter", checkpoint(), "all")
    run = train({f"{MODEL}.lora_adapter_path": adapter, "trainer.total_training_steps": 2, **KL, **INCLUDES, **changes})
    oracle = Oracle(checkpoint(), RECORDS, Settings(kl_coef=0.5), adapter=adapter)
    oracle.reference = copy.deepcopy(oracle.model)
    first, second = (record["actor/kl_loss"] for record in run.metrics)
    assert first < 1e-8 < second
    assert_run_equals_oracle(with_gradients(run) if "strategy" in changes else run, oracle)


@pytest.mark.exhaustive
def test_rl_starts_from_the_adapter_that_sft_exports(train, tmp_path):
    adapter = train(sft_job(tmp_path, ONE_TURN) | {f"{MODEL}.lora_rank": 4}).folder / "final" / "adapter"
    to_base, to_sft = (train({f"{MODEL}.lora_adapter_path": adapter, **KL, **own}) for own in ({}, INCLUDES))
    assert to_sft.metrics[0]["actor/kl_loss"] < 1e-8 < 1e-4 < to_base.metrics[0]["actor/kl_loss"]


def test_it_needs_an_adapter(refused):
    assert "include_adapter needs an adapter" in refused({f"{MODEL}.lora_rank": 4, **KL, **INCLUDES})


def test_a_generation_has_no_reference_and_so_needs_no_adapter():
    (config,) = compose_quickly(as_arguments({"device": "cpu", "data.output_path": "out.jsonl", **KL, **INCLUDES}))
    assert config.actor_rollout_ref.ref.include_adapter


@pytest.mark.slow
def test_an_adapter_is_not_applied_to_an_export_that_has_it_merged(train, refused):
    first = train({f"{MODEL}.lora_rank": 4}).folder / "final"
    on_export = {f"{MODEL}.path": first}
    assert "merged in already" in refused({**on_export, f"{MODEL}.lora_adapter_path": first / "adapter"})
    second = train({**on_export, f"{MODEL}.lora_rank": 4}).folder / "final"
    train({**on_export, f"{MODEL}.lora_adapter_path": second / "adapter"})  # This one was trained on the export.
