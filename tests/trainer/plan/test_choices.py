"""The settings that the plan chooses by the free memory, and that a run uses them."""

import json

import pytest
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers.modeling_layers import GradientCheckpointingLayer

from tests.support.plans import layout
from tests.support.runs import ACTOR, FSDP, MODEL, RANKS, ROLLOUT

REF = "actor_rollout_ref.ref"
TOKENS, OLD_TOKENS = f"{ACTOR}.ppo_max_token_len_per_gpu", f"{ROLLOUT}.log_prob_max_token_len_per_gpu"
REF_TOKENS, LAYERS = f"{REF}.log_prob_max_token_len_per_gpu", f"{MODEL}.gradient_checkpointing_layers"
RESHARD, NO_SYNC = f"{FSDP}.reshard_after_forward", f"{FSDP}.use_no_sync_for_gradient_accumulation"
MEMORY, GIB = "trainer.device_memory_gb", 2**30


def update_gib(check):
    return check.memory().pools["actor"].phases["actor"].total / GIB


def test_a_small_model_on_large_devices_recomputes_nothing_and_communicates_once():
    assert layout({}).choices == {
        **{TOKENS: 8192, OLD_TOKENS: 32768, REF_TOKENS: 32768, LAYERS: 0},
        **{RESHARD: False, NO_SYNC: True, f"{REF}.fsdp_config.reshard_after_forward": False},
    }


@pytest.mark.slow
def test_less_memory_gives_leaner_choices_and_never_a_warning():
    checks = [layout({MEMORY: size, f"{ROLLOUT}.gpu_memory_utilization": 0.7}) for size in (40, 24, 16)]
    first, second, third = (check.choices[LAYERS] for check in checks)
    assert 0 < first < second < third <= 28
    assert not any(list(check.memory().checks()) for check in checks)
    assert layout({MEMORY: 8.5}).choices[TOKENS] == 4096


def test_the_choice_holds_when_short_responses_let_more_pictures_into_a_micro_batch():
    chosen = layout({MEMORY: 40}).choices
    assert 30 < update_gib(layout({MEMORY: 40, **chosen, "data.max_response_length": 1})) < 0.9 * 40


@pytest.mark.parametrize(
    ("typed", "not_chosen"),
    [
        ({f"{MODEL}.enable_gradient_checkpointing": True, TOKENS: 2048}, {LAYERS, TOKENS, OLD_TOKENS, REF_TOKENS}),
        ({f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2, f"{REF}.log_prob_use_dynamic_bsz": True}, {TOKENS, OLD_TOKENS}),
        ({LAYERS: 3, RESHARD: True, f"{FSDP}.mixed_precision.reduce_dtype": "bf16"}, {LAYERS, RESHARD, NO_SYNC}),
    ],
    ids=["recomputation and tokens", "responses", "sharding"],
)
def test_what_the_user_typed_is_left_alone(typed, not_chosen):
    assert layout(typed).choices.keys() == {
        *(TOKENS, OLD_TOKENS, REF_TOKENS, LAYERS, RESHARD, NO_SYNC, f"{REF}.fsdp_config.reshard_after_forward")
    } - set(not_chosen)


@pytest.mark.slow
def test_experts_get_large_micro_batches_before_less_recomputation():
    choices = layout({"trainer.nnodes": 2, f"{FSDP}.fsdp_size": 16}, "qwen3vl_30b").choices
    assert choices[TOKENS] == 32768 and choices[LAYERS] > 40


def test_an_engine_that_stays_awake_keeps_its_share():
    awake = layout({f"{ROLLOUT}.free_cache_engine": False})
    assert awake.memory().engine_memory_fraction == 0.5 and awake.choices[LAYERS] > 0


@pytest.mark.parametrize(("ranks", "gib", "keeps"), [(8, 80, True), (1, 80, True), (1, 40, False)])
def test_the_native_engine_keeps_its_weights_and_graphs_where_they_fit(ranks, gib, keeps):
    settings = {"rollout": "native", RANKS: ranks, MEMORY: gib}
    check, key = layout(settings), f"{ROLLOUT}.keep_weights"
    assert check.choices[key] is keeps
    beside_the_update = check.memory().pools["actor"].phases["actor"].engine_weights
    assert beside_the_update == pytest.approx(keeps * 2 * 2.13e9, rel=0.01)


def test_a_frozen_towers_full_cache_counts_in_every_phase_and_against_the_engines_share():
    settings = {f"{MODEL}.freeze": "[vision]", f"{ROLLOUT}.gpu_memory_utilization": 0.95}
    settings |= layout({MEMORY: 16}).choices
    without, cached = (layout({**settings, f"{MODEL}.feature_cache_gb": size}).memory() for size in (0, 4))
    for role in ("actor", "ref"):
        assert cached.pools["actor"].phases[role].total - without.pools["actor"].phases[role].total == 4 * GIB
    assert without.engine_memory_fraction - cached.engine_memory_fraction == pytest.approx(4 / 80)


def test_a_cpu_chooses_only_within_a_size_that_it_is_given():
    assert layout({"device": "cpu", MEMORY: None}).choices == {}
    assert layout({"device": "cpu", MEMORY: 500}).choices[LAYERS] == 0


def test_a_number_of_layers_is_refused_with_recomputation_off(refused):
    assert "Remove one of them" in refused({LAYERS: 2, f"{MODEL}.enable_gradient_checkpointing": False})


@pytest.mark.slow
def test_a_run_uses_and_records_what_the_plan_prints_and_resumes_with_another_choice(train, plan, one_step, caplog):
    def recomputed_layers(changes, into=None):
        calls = []

        def note(module, _):
            if isinstance(module, GradientCheckpointingLayer) and module.training and hasattr(module, "self_attn"):
                calls.append(module)

        with register_module_forward_pre_hook(note):
            run = train({"trainer.save_freq": 1, **changes}, into=into)
        return run, len(calls) - len(set(calls))

    run, recomputed = recomputed_layers({MEMORY: 8})
    recorded = json.loads((run.folder / "manifest.json").read_text())["chosen_settings"]
    printed = plan({**one_step, "device": "cpu", MEMORY: 8}).section("Chosen by the free memory").split()
    assert sorted(printed) == sorted(f"{key}={json.dumps(value)}" for key, value in recorded.items())
    assert recomputed == recorded[LAYERS] == 0

    assert recomputed_layers({LAYERS: 2, "trainer.total_training_steps": 2}, into=run)[1] == 2
    train({"trainer.save_freq": 1, "trainer.total_training_steps": 2}, into=run)  # A finished run refuses any change.
    assert "gradient_checkpointing" not in caplog.text
