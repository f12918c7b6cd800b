"""Tests with tiny models in the file formats of the published Qwen models, which older Transformers versions wrote."""

import json
import shutil

import pytest
import safetensors.torch

from tests.support.comparison import assert_run_equals_oracle
from tests.support.engines import case
from tests.support.oracle import Oracle
from tests.support.runs import MODEL
from tests.support.samples import RECORDS
from tests.support.templates import published


def write_published(folder, plain, family):
    """Returns the stop tokens. `plain` gets the same template and stop tokens, in today's formats."""
    is_older = family == "tiny_qwen25vl"
    template = published("qwen2_5_vl" if is_older else "qwen3_vl")
    (plain / "chat_template.jinja").write_text(template)
    config, processor = (json.loads((plain / name).read_text()) for name in ("config.json", "processor_config.json"))
    text = config["text_config"]
    stops = [text["eos_token_id"], text["bos_token_id"]]
    sampling = {"do_sample": True, "top_k": 1, "top_p": 0.001, "temperature": 0.1, "repetition_penalty": 1.05}
    (plain / "generation_config.json").write_text(json.dumps({"eos_token_id": stops, **sampling}))
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("*.jinja", "processor_config.json", "*.safetensors"))

    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    config["vision_config"].pop("rope_parameters", None)
    images = processor["image_processor"] | {"processor_class": processor["processor_class"]}
    tensors = safetensors.torch.load_file(plain / "model.safetensors")
    files = {"chat_template.json": {"chat_template": template}}
    if is_older:
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        text.pop("layer_types")
        config = text | {name: value for name, value in config.items() if name != "text_config"}
        config["transformers_version"] = "4.41.2"
        size = images.pop("size")
        images |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
        tensors = {
            name.replace("model.visual.", "visual.").replace("model.language_model.", "model."): tensor
            for name, tensor in tensors.items()
        }
    else:
        config["transformers_version"] = "4.57.0.dev0"
        images["image_processor_type"] = "Qwen2VLImageProcessorFast"
        files["video_preprocessor_config.json"] = processor["video_processor"]
        text["num_experts"] = text.pop("num_local_experts", None) or text["num_experts"]
        tensors = {name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in tensors.items()}

    shard_of = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        shard_tensors = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        safetensors.torch.save_file(shard_tensors, folder / shard, metadata={"format": "pt"})
    files |= {"config.json": config, "preprocessor_config.json": images}
    files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": shard_of}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return stops


@pytest.mark.parametrize(
    ("engine", "family"),
    [
        case(engine, family, in_ci=engine == "native")
        for engine in ("native", "vllm", "sglang")
        for family in ("tiny_qwen25vl", "tiny_qwen3vl_moe")
    ],
)
def test_it_trains_and_exports_as_todays_format_does(train, checkpoint, tmp_path, engine, family):
    plain = shutil.copytree(checkpoint(family), tmp_path / "plain")
    stops = write_published(tmp_path / "published", plain, family)
    run = train({f"{MODEL}.path": tmp_path / "published", "rollout": engine, "data.max_response_length": 60})
    assert {line["response_ids"][-1] for line in run.rollouts() if len(line["response_ids"]) < 60} <= set(stops)
    assert not any(set(line["response_ids"][:-1]) & set(stops) for line in run.rollouts())
    assert_run_equals_oracle(run, Oracle(plain, RECORDS))
    assert json.loads((run.folder / "final/generation_config.json").read_text())["eos_token_id"] == stops
