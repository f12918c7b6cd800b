import contextlib
import json
import shlex
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from conf.errors import ConfigError
from conf.model_schema import ModelConfig
from tests.support.comparison import assert_engine_agrees, assert_run_equals_oracle
from tests.support.oracle import Oracle, plain_inputs
from tests.support.runs import ACTOR, MODEL, load_weights
from tests.support.samples import EACH_FAMILY, RECORDS
from trainer import export
from trainer.cli.compose import compose_runs
from workers.models.loading.builder import ModelBuilder
from workers.models.loading.meta_model import MetaModel
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.models.tiny import NAMES, Shape, write_random_checkpoint

RELEASE = Path(__file__).parents[3] / "releases/8f5b900"


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def test_an_unsupported_model(refused, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    message = refused({f"{MODEL}.path": tmp_path / "gpt2"})
    assert "a gpt2 model, which is not supported" in message
    assert "Qwen3-VL" in message


def test_a_quantised_model(refused, copy):
    edit_config(copy, quantization_config={"quant_method": "awq"})
    assert "quantised" in refused({f"{MODEL}.path": copy})


def test_a_config_from_which_no_model_can_be_built(refused, copy):
    file = copy / "config.json"
    file.write_text(file.read_text().replace('"silu"', '"SiLU"'))
    assert "KeyError('SiLU'). Correct its config.json" in refused({f"{MODEL}.path": copy})


def test_a_missing_folder(refused, tmp_path):
    assert f"There is no folder {tmp_path}/nowhere" in refused({f"{MODEL}.path": tmp_path / "nowhere"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("config.json", "config.json"),
        ("model.safetensors", "no .safetensors file"),
        ("chat_template.jinja", "no chat template"),
        ("processor_config.json", "processor"),
    ],
)
def test_a_missing_file(refused, copy, file, expected):
    (copy / file).unlink()
    assert expected in refused({f"{MODEL}.path": copy})


def test_cut_off_weights(refused, copy):
    file = copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    assert "Cannot read the weights" in refused({f"{MODEL}.path": copy})


def test_a_missing_tensor_is_not_filled_with_noise(refused, copy):
    tensors = safetensors.torch.load_file(copy / "model.safetensors")
    del tensors["model.visual.merger.linear_fc1.weight"]
    safetensors.torch.save_file(tensors, copy / "model.safetensors")
    assert "model.visual.merger.linear_fc1.weight" in refused({f"{MODEL}.path": copy})


@pytest.mark.slow
def test_a_tied_weight_under_its_other_name_or_with_two_values(train, refused, checkpoint, copy):
    tensors = safetensors.torch.load_file(checkpoint() / "model.safetensors")
    embedding = tensors.pop("model.language_model.embed_tokens.weight")
    safetensors.torch.save_file({**tensors, "lm_head.weight": embedding}, copy / "model.safetensors")
    assert_run_equals_oracle(train({f"{MODEL}.path": copy}), Oracle(checkpoint(), RECORDS))
    tensors |= {"model.language_model.embed_tokens.weight": embedding, "lm_head.weight": -embedding}
    safetensors.torch.save_file(tensors, copy / "model.safetensors")
    assert "Set tie_word_embeddings to false" in refused({f"{MODEL}.path": copy})


@pytest.mark.parametrize("change", ["none", "last rows", "last element", "middle element", "more rows"])
def test_a_tied_head_must_equal_the_embedding_everywhere(copy, change):
    tensors = safetensors.torch.load_file(copy / "model.safetensors")
    head = tensors["model.language_model.embed_tokens.weight"].clone()
    head[{"last rows": slice(-3, None), "last element": (-1, -1), "middle element": (150, 7)}.get(change, [])] += 1e-3
    head = torch.cat([head, head[:8]]) if change == "more rows" else head
    safetensors.torch.save_file({**tensors, "lm_head.weight": head}, copy / "model.safetensors")
    model = MetaModel(ModelBuilder(ModelConfig(path=str(copy)), seed=0))
    refusal = pytest.raises(ConfigError, match="Set tie_word_embeddings to false")
    with contextlib.nullcontext() if change == "none" else refusal:
        model.check_weights()


def test_a_checkpoint_as_the_model_names_the_command_that_works(refused, tmp_path):
    message = refused({f"{MODEL}.path": RELEASE / "full/global_step_1"})
    *_, source, out = words = shlex.split(message.split("`")[1])
    assert words[:3] == ["python", "-m", "trainer.export"] and f"set {MODEL}.path={out}." in message
    assert export.main([source, str(tmp_path / out)]) == 0
    assert PretrainedCheckpoint(str(tmp_path / out)).weights.shapes


@pytest.mark.parametrize(
    ("key", "path", "advice"),
    [
        ("path", "full/global_step_1/actor", "trainer.export {}/full/global_step_1 OUT`"),
        ("path", "full/global_step_1/huggingface", "trainer.export {}/full/global_step_1 OUT`"),
        ("path", "full", "model.path={}/full/final"),
        ("lora_adapter_path", "lora/global_step_1", "lora_adapter_path=OUT/adapter"),
        ("lora_adapter_path", "lora", "lora_adapter_path={}/lora/final/adapter"),
    ],
)
def test_other_folders_of_a_run_as_the_model(key, path, advice):
    with pytest.raises(ConfigError) as refusal:
        builder = ModelBuilder(ModelConfig(**{"path": str(RELEASE / "model"), key: str(RELEASE / path)}), seed=0)
        assert builder.pretrained.weight_files  # A checkpoint's settings alone are enough for `trainer.generate`.
    assert advice.format(RELEASE) in str(refusal.value)


def test_a_checkpoint_of_verl_as_the_model(tmp_path):
    (tmp_path / "actor").mkdir()
    (tmp_path / "actor/model_world_size_8_rank_0.pt").touch()
    with pytest.raises(ConfigError, match=r"verl\.model_merger"):
        PretrainedCheckpoint(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model_type"),
    [*zip(NAMES, ["qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe"], strict=True)],
)
def test_tiny_models_are_made_on_first_use_and_always_alike(name, model_type, tmp_path):
    (config,) = compose_runs([f"model={name}"])
    made = PretrainedCheckpoint(config.actor_rollout_ref.model.path)
    assert made.family.name == model_type
    write_random_checkpoint(tmp_path, name, Shape())
    torch.testing.assert_close(load_weights(made.folder), load_weights(tmp_path), rtol=0, atol=0)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_the_pixel_limit_holds_and_is_saved_with_the_model(train, checkpoint, family):
    run = train({f"{MODEL}.path": checkpoint(family), "data.max_pixels": 4096, f"{ACTOR}.optim.lr": 0})
    oracle = Oracle(run.folder / "final", RECORDS)
    assert_engine_agrees(run.rollouts(), oracle)
    unlimited = transformers.AutoProcessor.from_pretrained(checkpoint(family))
    for line in run.rollouts():
        images = len(RECORDS[line["row"]]["images"])
        assert line["prompt_ids"].count(oracle.model.config.image_token_id) <= 5 * images
        assert (len(line["prompt_ids"]) < plain_inputs(unlimited, RECORDS[line["row"]])["input_ids"].numel()) == (
            images > 0
        )


def test_min_pixels_scales_small_images_up(train, checkpoint):
    run = train({"data.min_pixels": 100 * 32 * 32, "data.shuffle": False})
    assert (
        run.rollouts()[0]["prompt_ids"].count(PretrainedCheckpoint(str(checkpoint())).family.config.image_token_id)
        >= 100
    )


def test_limits_that_a_family_cannot_honour(refused, checkpoint):
    assert "Remove data.min_pixels" in refused({f"{MODEL}.path": checkpoint("tiny_smolvlm"), "data.min_pixels": 9})
    assert "at least 1024" in refused({"data.max_pixels": 256})


def test_generation_settings_that_transformers_would_not_save(train, copy):
    settings = {"do_sample": False, "temperature": 0.1, "eos_token_id": [5, 6]}
    (copy / "generation_config.json").write_text(json.dumps(settings))
    saved = transformers.GenerationConfig.from_pretrained(train({f"{MODEL}.path": copy}).folder / "final")
    assert {name: getattr(saved, name) for name in settings} == settings
