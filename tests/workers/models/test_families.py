import json
import shutil

import pytest
import safetensors.torch
import torch

from conf.errors import ConfigError
from tests.support.comparison import assert_same_gradients
from tests.support.runs import MODEL, load_weights
from tests.support.samples import TEXT_RECORDS, write_records
from workers.models.families.qwen import PatchProduct
from workers.models.loading.pretrained import PretrainedCheckpoint


@pytest.mark.parametrize("family", ["tiny_qwen3vl", pytest.param("tiny_qwen25vl", marks=pytest.mark.slow)])
def test_the_patch_product_gives_the_convolutions_gradients(train, checkpoint, monkeypatch, family):
    """The run uses FSDP2, since the product must read the weights that FSDP2 has gathered."""
    changes = {f"{MODEL}.path": checkpoint(family), "actor_rollout_ref.actor.fsdp_config.offload_policy": True}
    expected, kinds = train(changes), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: kinds.add(type(module))):
        monkeypatch.setattr("workers.models.families.qwen._has_fast_convolution", lambda *_: False)
        run = train(changes)
    assert PatchProduct in kinds and torch.nn.Conv3d not in kinds
    assert_same_gradients(run.gradients[0], expected.gradients[0])


def test_gemmas_published_names_are_those_that_transformers_loads(checkpoint, tmp_path):
    folder, weights = (
        shutil.copytree(checkpoint("tiny_gemma3"), tmp_path / "model"),
        load_weights(checkpoint("tiny_gemma3")),
    )
    old = {"model.language_model.": "language_model.model.", "model.vision_tower.": "vision_tower.vision_model."}
    old["model.multi_modal_projector."] = "multi_modal_projector."
    stored = {name.replace(*pair): own.data for name, own in weights.items() for pair in old.items() if pair[0] in name}
    safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    ours = PretrainedCheckpoint(str(folder)).weights
    assert all(ours.read(name).equal(weight) for name, weight in load_weights(folder).items())


@pytest.mark.parametrize(
    ("model_type", "text", "setting"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "layer_types=linear_attention"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(model_type, text, setting, tmp_path):
    config = {"model_type": model_type} | (text if model_type == "qwen3" else {"text_config": text})
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=f"has {setting}, which is not supported"):
        PretrainedCheckpoint(str(tmp_path))


@pytest.mark.parametrize("damage", ["experts.3.up_proj.weight", "experts.0.down_proj.weight"])
def test_files_that_lack_one_experts_matrix_are_refused(refused, checkpoint, tmp_path, damage):
    folder = shutil.copytree(checkpoint("tiny_qwen3_moe"), tmp_path / "model")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    del tensors[f"model.layers.1.mlp.{damage}"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    rows = write_records(tmp_path / "rows.parquet", TEXT_RECORDS)
    assert "lacks 1 of the tensors" in refused({f"{MODEL}.path": folder, "data.train_files": rows})
