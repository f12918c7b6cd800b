"""Compares LoRA training with plain PEFT."""

import json
import shutil

import pytest
import safetensors.torch

from tests.support.comparison import assert_run_equals_oracle, assert_same_weights
from tests.support.formulas import Settings
from tests.support.oracle import Oracle, part_of
from tests.support.runs import ACTOR, FSDP, MODEL, RANKS, SEQUENCE
from tests.support.samples import FAMILIES, RECORDS, write_adapter

KL = {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.3, "trainer.total_training_steps": 2}
slow = pytest.mark.slow


def adapter_of(run):
    return safetensors.torch.load_file(run.folder / "final/adapter/adapter_model.safetensors")


@pytest.mark.parametrize(
    ("family", "parts", "layout"),
    [
        ("tiny_qwen25vl", "all", {}),
        *(pytest.param(family, "all", {RANKS: 2}, marks=slow) for family in FAMILIES[:2]),
        *(pytest.param(family, "all", {RANKS: 2}, marks=pytest.mark.exhaustive) for family in FAMILIES[2:]),
        pytest.param("tiny_qwen3vl", "language", {RANKS: 4, SEQUENCE: 2, f"{FSDP}.offload_policy": True}, marks=slow),
        pytest.param("tiny_qwen3vl", "vision", {RANKS: 2, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2}, marks=slow),
        pytest.param("tiny_qwen3vl", "language", {"actor_rollout_ref.ref.nnodes": 1}, marks=slow),
    ],
    ids=str,
)
def test_going_on_from_an_adapter(train, checkpoint, tmp_path, family, parts, layout):
    """The stored adapter's B is not zero, so the first rollout already needs it, and the reference already differs."""
    adapter = write_adapter(tmp_path / "adapter", checkpoint(family), parts)
    run = train({f"{MODEL}.path": checkpoint(family), f"{MODEL}.lora_adapter_path": adapter, **KL, **layout})
    assert run.metrics[0]["actor/kl_loss"] > 1e-3
    oracle = Oracle(checkpoint(family), RECORDS, Settings(kl_coef=0.3), adapter=adapter)
    assert_run_equals_oracle(run, oracle)
    assert_same_weights(
        Oracle(checkpoint(family), RECORDS, adapter=run.folder / "final/adapter").weights(), oracle.weights()
    )


@slow
@pytest.mark.parametrize("layout", [{}, {RANKS: 4}], ids=str)
def test_new_adapters_start_alike_in_any_layout(train, checkpoint, layout):
    lora = {f"{MODEL}.lora_rank": 3, f"{MODEL}.lora_alpha": 12}
    untrained = train({**lora, f"{ACTOR}.optim.lr": 0})
    assert all(tensor.any() == ("lora_A" in name) for name, tensor in adapter_of(untrained).items())
    settings = json.loads((untrained.folder / "final/adapter/adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], settings["base_model_name_or_path"]) == (3, 12, str(checkpoint()))
    run = train({**lora, **KL, **layout})
    oracle = Oracle(checkpoint(), RECORDS, Settings(kl_coef=0.3), adapter=untrained.folder / "final/adapter")
    assert_run_equals_oracle(run, oracle)


@slow
@pytest.mark.parametrize(
    ("changes", "parts", "endings"),
    [
        ({}, "aligner language vision", None),
        ({"freeze": "[vision,aligner]"}, "language", "down_proj gate_proj k_proj o_proj q_proj up_proj v_proj"),
        ({"freeze": "[language,aligner]"}, "vision", "linear_fc1 linear_fc2 proj qkv"),
        ({"target_modules": "[q_proj,qkv]"}, "language vision", "q_proj qkv"),
        ({"target_modules": "q_proj"}, "language", "q_proj"),
        ({"target_modules": r".*self_attn\.(q|v)_proj"}, "language", "q_proj v_proj"),
        ({"exclude_modules": ".*(visual|mlp).*"}, "language", "k_proj o_proj q_proj v_proj"),
    ],
    ids=str,
)
def test_which_layers_get_adapters(check, one_step, changes, parts, endings):
    changes = {f"{MODEL}.{key}": value for key, value in {"lora_rank": 2, **changes}.items()}
    trained = check(one_step["data.train_files"], changes).models["actor"].trained
    assert all(".lora_" in name and "lm_head" not in name for name in trained)
    assert sorted(set(map(part_of, trained))) == parts.split()
    assert endings is None or sorted({name.split(".")[-3] for name in trained}) == endings.split()


@slow
def test_targets_that_name_nothing(refused):
    lora = {f"{MODEL}.lora_rank": 2}
    assert "Did you mean v_proj?" in refused({**lora, f"{MODEL}.target_modules": "[q_proj,v_porj]"})
    assert "no linear layer of a part that trains" in refused({**lora, f"{MODEL}.target_modules": "[lm_head]"})
    assert "No layer is left" in refused({**lora, f"{MODEL}.exclude_modules": ".*"})
    assert "names no linear layer" in refused({**lora, f"{MODEL}.exclude_modules": "visual"})
    assert "names no layer" in refused({**lora, f"{MODEL}.target_modules": None})
    assert "no regular expression" in refused({**lora, f"{MODEL}.target_modules": "*_proj"})


def test_lora_keys_without_a_rank_warn(check, one_step, caplog):
    check(one_step["data.train_files"], {f"{MODEL}.lora_alpha": 32})
    assert "All weights train" in caplog.text


@slow
def test_adapters_that_do_not_fit(refused, checkpoint, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", checkpoint(), "all")
    start = {f"{MODEL}.lora_adapter_path": adapter}
    assert "has rank 2" in refused({**start, f"{MODEL}.lora_rank": 8})
    assert "which is frozen" in refused({**start, f"{MODEL}.freeze": "[vision]"})
    assert "Use the adapter's own base" in refused({**start, f"{MODEL}.path": checkpoint("tiny_smolvlm")})
    assert "Cannot read the adapter" in refused({f"{MODEL}.lora_adapter_path": checkpoint()})
    dora = write_adapter(tmp_path / "dora", checkpoint(), "language", use_dora=True)
    assert "sets use_dora" in refused({f"{MODEL}.lora_adapter_path": dora})
    tensors = safetensors.torch.load_file(adapter / "adapter_model.safetensors")
    lost, _ = tensors.popitem()
    safetensors.torch.save_file(tensors, adapter / "adapter_model.safetensors")
    assert lost.removeprefix("base_model.model.") in refused(start)


@slow
def test_an_adapter_with_older_names_and_its_own_scales(train, checkpoint, tmp_path):
    base = checkpoint("tiny_qwen25vl")
    options = {
        "use_rslora": True,
        "rank_pattern": {"q_proj": 4},
        "alpha_pattern": {"model.language_model.layers.0.self_attn.q_proj": 3},
        "lora_dropout": 0.5,
    }
    adapter = write_adapter(tmp_path / "adapter", base, "all", **options)
    older = shutil.copytree(adapter, tmp_path / "older")
    tensors = safetensors.torch.load_file(older / "adapter_model.safetensors")
    renamed = {
        name.replace("model.visual", "visual").replace("model.language_model", "model"): tensor.clone()
        for name, tensor in tensors.items()
    }
    safetensors.torch.save_file(renamed, older / "adapter_model.safetensors")
    settings = older / "adapter_config.json"
    settings.write_text(settings.read_text().replace("model.language_model.layers", "model.layers"))
    run = train({f"{MODEL}.path": base, f"{MODEL}.lora_adapter_path": older})
    oracle = Oracle(base, RECORDS, adapter=adapter)
    oracle.adapted.eval()
    assert_run_equals_oracle(run, oracle)


@slow
def test_a_critic_may_have_adapters_too(train):
    run = train({"algorithm": "ppo", "critic.model.lora_rank": 2, "trainer.total_training_steps": 2})
    gradients = run.critic_gradients[1]
    assert {name for name in gradients if ".lora_" not in name} == {"lm_head.weight", "lm_head.bias"}
    assert all(gradient.any() for name, gradient in gradients.items() if "lora_B" in name and "language" in name)
