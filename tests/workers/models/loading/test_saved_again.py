"""A model's and an adapter's settings, as editors save them."""

import shutil

import pytest
import transformers

from conf.errors import ConfigError
from conf.model_schema import ModelConfig
from tests.support.editors import FORMS, save_all_again
from tests.support.samples import write_adapter
from workers.models.loading.builder import ModelBuilder
from workers.models.loading.meta_model import MetaModel


@pytest.fixture(scope="module")
def clean(checkpoint, tmp_path_factory):
    """A model in several files, with an adapter."""
    folder = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("clean") / "model")
    (folder / "model.safetensors").unlink()
    transformers.AutoModelForImageTextToText.from_pretrained(checkpoint()).save_pretrained(folder, max_shard_size=10**5)
    write_adapter(folder / "adapter", checkpoint(), "language")
    return folder


def everything_read(folder):
    model = MetaModel(ModelBuilder(ModelConfig(path=str(folder), lora_adapter_path=str(folder / "adapter")), seed=0))
    pretrained = model.builder.pretrained
    processor = pretrained.load_processor(None, None)
    return {
        "config": pretrained.family.config.to_dict(),
        "stop tokens": pretrained.stop_tokens,
        "fingerprints": pretrained.fingerprints,
        "template": processor.chat_template,
        "images": processor.image_processor.to_dict(),
        "ids": processor.tokenizer("<|im_start|>图 x<|im_end|>")["input_ids"],
        "scales": model.builder.adapters.scales(model.model),
    }


@pytest.mark.parametrize("form", FORMS)
def test_they_give_the_clean_files_result(clean, tmp_path, form):
    save_all_again(folder := shutil.copytree(clean, tmp_path / "model"), form)
    (folder / "notes.json").write_bytes(b"\xff is not the model's")
    read = everything_read(folder)
    assert read == everything_read(clean)
    assert read["stop tokens"] == list(range(0, 320, 6)) and set(read["scales"].values()) == {0.5}


@pytest.mark.parametrize(
    ("name", "content", "fix"),
    [
        ("config.json", b'{"model_type": "qwen3_vl",}', "Make it valid JSON"),
        ("generation_config.json", b'{"eos_token_id": [5, 6', "Make it valid JSON"),
        ("generation_config.json", b'{"eos_token_id": ["5"]}', "Write whole numbers"),
        ("adapter/adapter_config.json", b'{"peft_type": "LORA", "r": "2"}', "r must be a whole number"),
        ("adapter/adapter_config.json", b'{"peft_type": "LORA", "lora_alpha": NaN}', "a finite number"),
        ("model.safetensors.index.json", b"[]", "not a JSON object"),
        ("tokenizer.json", b"", "Make it valid JSON"),
        ("chat_template.jinja", "é{{ messages }}".encode("cp1252"), "Save it as UTF-8"),
        ("adapter/adapter_config.json", b"// Mine.\n{}", "Make it valid JSON"),
    ],
)
def test_an_unreadable_file_is_named(clean, tmp_path, name, content, fix):
    folder = shutil.copytree(clean, tmp_path / "model")
    (folder / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"Cannot read {folder / name}: .*{fix}"):
        everything_read(folder)
