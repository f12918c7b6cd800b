import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from tests.support.comparison import BOUND, assert_run_equals_oracle
from tests.support.oracle import Oracle, plain_inputs
from tests.support.runs import ACTOR, MODEL, RANKS, load_weights
from tests.support.samples import FAMILIES, RECORDS, write_adapter
from trainer import export
from trainer.checkpoints import huggingface
from trainer.step.ppo import PPOStep

SAVE = {"trainer.save_freq": 1}
slow = pytest.mark.slow


def exported(source, out, *options, status=0):
    assert export.main([str(source), str(out), *map(str, options)]) == status
    return out


def stored(folder):
    return {
        name: own for file in folder.glob("*.safetensors") for name, own in safetensors.torch.load_file(file).items()
    }


@pytest.mark.parametrize(
    ("family", "lora", "layout"),
    [
        ("tiny_qwen25vl", False, {}),
        pytest.param("tiny_qwen25vl", True, {}, marks=slow),
        pytest.param("tiny_smolvlm", False, {}, marks=slow),
        *(
            pytest.param(family, lora, {RANKS: 2}, marks=slow if number == 1 - lora else pytest.mark.exhaustive)
            for number, family in enumerate(FAMILIES)
            for lora in (False, True)
        ),
    ],
    ids=str,
)
def test_plain_transformers_gets_the_same_grid_and_logits(
    train, checkpoint, tmp_path, monkeypatch, family, lora, layout
):
    """An export must see images as training did. Step 2's rollout shows what step 1's model saw and said."""
    base = shutil.copytree(checkpoint(family), tmp_path / "base")
    changes = {f"{MODEL}.lora_adapter_path": write_adapter(tmp_path / "adapter", base, "all")} if lora else {}
    changes |= {f"{MODEL}.path": base, "data.max_pixels": 4096, "trainer.total_training_steps": 2}
    run = train({**changes, **SAVE, **layout})
    moved = base.rename(tmp_path / "moved")
    monkeypatch.setattr(huggingface, "FILE_BYTES", 2**18)
    out = exported(run.folder / "global_step_1", tmp_path / "new/out", *(["--base", moved] if lora else []))

    assert len(list(out.glob("model-*.safetensors"))) > 2
    assert stored(out).keys() == stored(moved).keys()
    assert load_weights(out)
    oracle, unlimited = Oracle(out, RECORDS), transformers.AutoProcessor.from_pretrained(moved)
    for line in run.rollouts(2):
        ids, uncapped = (plain_inputs(own, RECORDS[line["row"]])["input_ids"] for own in (oracle.processor, unlimited))
        assert ids[0].tolist() == line["prompt_ids"]
        assert (ids.numel() < uncapped.numel()) == bool(RECORDS[line["row"]]["images"])
        assert oracle.score(line)[0].tolist() == pytest.approx(line["rollout_log_probs"], abs=BOUND)


@slow
def test_the_command(train, checkpoint, tmp_path, capsys):
    base = shutil.copytree(checkpoint(), tmp_path / "base")
    run = train({**SAVE, f"{MODEL}.path": base, f"{MODEL}.lora_rank": 2, "trainer.export_dtype": "bf16"})
    out = exported(run.folder, tmp_path / "out", "--dtype", "bfloat16")
    assert {weight.dtype for weight in load_weights(out).values()} == {torch.bfloat16}
    torch.testing.assert_close(stored(out), stored(run.folder / "final"), rtol=0, atol=0)
    assert len({file.stat().st_mode for file in out.rglob("*.*")}) == 1
    exported(run.folder / "global_step_1/actor", tmp_path / "of_role")

    def refusal(*arguments):
        exported(*arguments, status=2)
        return capsys.readouterr().err

    assert "is not empty" in refusal(run.folder, out)
    assert "not a whole LookOnce checkpoint" in refusal(out, tmp_path / "never")
    assert "not the model that the adapter" in refusal(run.folder, tmp_path / "never", "--base", out)
    shutil.rmtree(base)
    assert "Set --base" in refusal(run.folder, tmp_path / "never")
    assert not [*tmp_path.glob("never"), *tmp_path.glob(".unfinished*")]


def test_a_failed_export_keeps_the_weights(train, checkpoint, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as broken:
        broken.setattr(huggingface, "staging_path", lambda folder: checkpoint() / "config.json" / "no_folder")
        run = train({"algorithm": "ppo"}, status=1)
    assert f"The weights are safe in {run.folder}/final.unexported" in capsys.readouterr().err
    exported(run.folder / "final.unexported", run.folder / "final")
    assert not torch.equal(
        *(stored(folder)["model.language_model.norm.weight"] for folder in (run.folder / "final", checkpoint()))
    )


@slow
@pytest.mark.parametrize("expert_width", [48, 64], ids=["oblong", "square"])
def test_experts_stored_as_published(train, checkpoint, tmp_path, expert_width):
    """[experts, in, out]. At width 64 one tensor is square, and only its neighbour shows the layout."""
    plain = shutil.copytree(checkpoint("tiny_qwen3vl_moe"), tmp_path / "plain")
    config = transformers.AutoConfig.from_pretrained(plain)
    config.text_config.moe_intermediate_size = expert_width
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(plain)
    published = shutil.copytree(plain, tmp_path / "published")
    tensors = {name: own.mT.contiguous() if ".experts." in name else own for name, own in stored(plain).items()}
    safetensors.torch.save_file(tensors, published / "model.safetensors", metadata={"format": "pt"})

    run = train({f"{MODEL}.path": published})
    assert_run_equals_oracle(run, Oracle(plain, RECORDS))
    if expert_width == 48:
        unchanged = train({f"{MODEL}.path": published, f"{ACTOR}.optim.lr": 0})
        torch.testing.assert_close(stored(unchanged.folder / "final"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    "case", ["removed", *(pytest.param(case, marks=slow) for case in ("replaced", "critic", "lora"))]
)
def test_checkpoints_stay_whole_when_the_starting_model_goes_away(train, checkpoint, tmp_path, monkeypatch, case):
    base, step = shutil.copytree(checkpoint(), tmp_path / "base"), PPOStep.run

    def step_without_the_model(*arguments):
        shutil.rmtree(base)
        if case == "replaced":
            shutil.copytree(checkpoint("tiny_qwen25vl"), base)
        return step(*arguments)

    monkeypatch.setattr(PPOStep, "run", step_without_the_model)
    changes = {"algorithm": "ppo", "critic.model.path": base} if case == "critic" else {f"{MODEL}.path": base}
    changes |= {f"{MODEL}.lora_rank": 2} if case == "lora" else {}
    run = train({**changes, **SAVE, "data.train_batch_size": 1}, status=int(case == "lora"))  # Merging needs it.
    out = exported(run.folder, tmp_path / "out", "--base", checkpoint())
    assert load_weights(out).keys() == load_weights(checkpoint()).keys()
    for name in ("config.json", "generation_config.json"):
        assert json.loads((out / name).read_text()) == json.loads((checkpoint() / name).read_text())


@pytest.mark.parametrize("source", ["released", "new", pytest.param("tiny_smolvlm", marks=slow)])
def test_the_tokenizer_has_the_form_that_transformers_4_reads(unbroken, train, checkpoint, tmp_path, source):
    """Transformers 4.57 takes `extra_special_tokens` for a mapping, and has no `TokenizersBackend`."""
    if source == "released":
        release = Path(__file__).parents[2] / "releases/8f5b900"
        start, out = release / "model", exported(release / "full", tmp_path / "out")
    elif source == "new":
        start, out = checkpoint(), unbroken.folder / "final"
    else:
        start, out = checkpoint(source), train({f"{MODEL}.path": checkpoint(source)}).folder / "final"
    config = json.loads((out / "tokenizer_config.json").read_text())
    assert isinstance(config.get("extra_special_tokens", {}), dict)
    assert config["tokenizer_class"] in ("Qwen2Tokenizer", "PreTrainedTokenizerFast")
    before, after = (transformers.AutoProcessor.from_pretrained(folder).tokenizer for folder in (start, out))
    assert config["additional_special_tokens"] == before.extra_special_tokens
    assert (type(after), after.all_special_tokens) == (type(before), before.all_special_tokens)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=slow)])
def test_qwen35s_prediction_head_is_kept_as_it_is(train, checkpoint, tmp_path, monkeypatch, lora):
    base = shutil.copytree(checkpoint("tiny_qwen35_moe"), tmp_path / "base")
    head = {
        "mtp.fc.weight": torch.randn(300, 256).bfloat16(),
        "mtp.layers.0.mlp.experts.down_proj": torch.randn(4, 48, 128),
    }
    safetensors.torch.save_file(stored(base) | head, base / "model.safetensors", {"format": "pt"})
    names = stored(base).keys()
    run = train({**SAVE, f"{MODEL}.path": base, f"{MODEL}.lora_rank": 2 * lora, "data.train_batch_size": 1})
    if not lora:
        shutil.rmtree(base)
    monkeypatch.setattr(huggingface, "FILE_BYTES", 2**16)
    for folder in (run.folder / "final", exported(run.folder / "global_step_1", tmp_path / "out")):
        tensors = stored(folder)
        assert tensors.keys() == names and load_weights(folder)
        assert all(tensors[name].dtype == own.dtype and tensors[name].equal(own) for name, own in head.items())
