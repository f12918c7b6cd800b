"""verl's commands compose as they are, and to their recipes. tests/trainer/migrate/ has the other three workloads."""

import pytest

from tests.support.runs import ACTOR, FSDP, MODEL, ROLLOUT
from tests.support.workloads import WORKLOADS, differences, settings_of

# The recipes read the hub's copy of the data, whose rows lack the instruction that verl's files have.
DATA = {"data.train_files", "data.val_files", "data.prompt_template"}
# verl's command names no `model` choice, and writes no `final/`.
OURS = {f"{MODEL}.architecture", "trainer.export_dtype"}
# The 30B recipe sizes its micro-batches in tokens and does without Ulysses. Neither changes what is learnt.
REF = "actor_rollout_ref.ref"
FOR_SPEED = {
    *(f"{section}.ulysses_sequence_parallel_size" for section in (FSDP, f"{REF}.fsdp_config")),
    *(
        f"{prefix}_{size}_per_gpu"
        for prefix in (f"{ACTOR}.ppo", f"{REF}.log_prob", f"{ROLLOUT}.log_prob")
        for size in ("micro_batch_size", "max_token_len")
    ),
}


@pytest.mark.parametrize(("name", "revised"), [("geo3k_qwen3vl_30b", FOR_SPEED), ("geo3k_qwen3vl_235b", set())])
def test_a_verl_command_equals_its_recipe(name, revised):
    typed = (WORKLOADS / f"{name}.verl.args").read_text().splitlines()
    assert differences(settings_of(*typed), settings_of(f"recipe={name}")) == DATA | OURS | revised


def test_the_30b_recipe_takes_its_npu_values():
    on_gpu, on_npu = (settings_of("recipe=geo3k_qwen3vl_30b", device=device) for device in ("gpu", "npu"))
    assert {key: on_npu[key] for key in differences(on_gpu, on_npu)} == {
        "trainer.device": "npu",
        "trainer.nnodes": 2,
        f"{FSDP}.fsdp_size": 16,
        f"{ROLLOUT}.tensor_model_parallel_size": 8,
        f"{ROLLOUT}.gpu_memory_utilization": 0.8,
    }


def test_verls_other_spellings():
    settings = settings_of(
        f"+{MODEL}.override_config.attn_implementation=flash_attention_3",
        "+critic.model.override_config.attn_implementation=eager",
        f"+{ROLLOUT}.engine_kwargs.sglang.attention_backend=fa3",
        f"{ACTOR}.freeze_vision_tower=True",
        f"{ACTOR}.optim.warmup_style=cosine",
        f"{ACTOR}.use_torch_compile=True",
        "+data.mm_processor_kwargs.max_pixels=4096",
    )
    expected = {
        f"{MODEL}.override_config.attn_implementation": "flash_attention_3",
        "critic.model.override_config.attn_implementation": "eager",
        f"{ROLLOUT}.engine_kwargs.sglang": {"attention_backend": "fa3"},
        f"{MODEL}.freeze": ["vision", "aligner"],
        f"{ACTOR}.optim.lr_scheduler_type": "cosine",
        f"{FSDP}.use_torch_compile": True,
        "data.max_pixels": 4096,
    }
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(file.name.partition(".")[0] for file in WORKLOADS.glob("*.args")))
def test_a_miniature_keeps_its_recipes_algorithm_strategy_engine_and_rewards(name):
    full, small = settings_of(f"recipe={name}"), settings_of(f"recipe={name}_mini", device="cpu")
    changed = differences(full, small)
    assert not changed & {f"{ACTOR}.strategy", f"{ROLLOUT}.name", f"{ROLLOUT}.n", f"{MODEL}.freeze", "reward.functions"}
    assert not [key for key in changed if key.startswith("algorithm.") or "loss" in key or "offload" in key]
    assert small["trainer.logger"] == ["console"]
