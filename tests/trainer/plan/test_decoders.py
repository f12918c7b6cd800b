"""The plan's figures for each kind of decoder, against what autograd saves and what the native engine allocates."""

import json
from dataclasses import replace

import pytest
import torch

from tests.support.batches import group
from tests.support.configs import compose_quickly
from tests.support.plans import NO_DATA
from tests.support.runs import FSDP, MODEL, ROLLOUT, as_arguments
from trainer.layout.specs import model_specs
from trainer.plan.activations import Lengths, PackedShape, activations
from trainer.plan.engine_memory import engine_footprint
from trainer.plan.models import ModelSize
from workers.models.layouts import LayoutMaker
from workers.models.loading.meta_model import MetaModel
from workers.models.packing import pack
from workers.rollout.native.engine import NativeEngine
from workers.rollout.native.kv_cache import GROWTH, PAGE_SIZE

# The proportions of the published models, at a width of 256.
SIZES = {"vocab_size": 64, "hidden_size": 256, "num_hidden_layers": 4, "num_key_value_heads": 1, "pad_token_id": None}
SIZES |= {"num_attention_heads": 2, "head_dim": 128}
DENSE = SIZES | {"intermediate_size": 768}
EXPERTS = SIZES | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
TOWER = {"hidden_size": 32, "intermediate_size": 32}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 256}
CONFIGS = {
    "qwen3": {"model_type": "qwen3", **DENSE},
    "delta nets": {"model_type": "qwen3_5", "text_config": DENSE | NET, "vision_config": QWEN_TOWER},
    "gated attention": {
        "model_type": "qwen3_5",
        "text_config": DENSE | {"layer_types": ["full_attention"] * 4},
        "vision_config": QWEN_TOWER,
    },
    "shared expert": {
        "model_type": "qwen3_5_moe",
        "text_config": EXPERTS | {"shared_expert_intermediate_size": 256, "layer_types": ["full_attention"] * 4},
        "vision_config": QWEN_TOWER,
    },
    "gemma3": {
        "model_type": "gemma3",
        "mm_tokens_per_image": 49,
        "text_config": DENSE | {"sliding_window": 64, "sliding_window_pattern": 4},
        "vision_config": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "vision_use_head": False},
    },
}


def sized(settings):
    (config,) = compose_quickly(as_arguments({"device": "cpu", **settings}))
    spec = model_specs(config)["actor"]
    return config, spec, ModelSize(MetaModel(spec.builder()))


def saved_by_the_decoder(family, groups):
    """Returns the bytes that autograd saves in a forward pass in bf16, without the weights."""
    model, storages = family.build_model().to(torch.bfloat16), {}
    packed = pack(groups, "cpu", LayoutMaker(family.decoder))

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        inputs = packed.inputs
        embeddings = model.get_input_embeddings()(inputs.token_ids)
        family.run_decoder(model, embeddings, inputs.positions, inputs.image_indices, [], packed.layout)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_the_activations_are_within_7_percent_of_what_autograd_saves(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    settings = {f"{MODEL}.path": tmp_path, f"{MODEL}.enable_gradient_checkpointing": False}
    _, spec, size = sized(settings | {f"{MODEL}.freeze": "[vision,aligner]", f"{FSDP}.dtype": "bf16"})
    rows = group(0, 288, 161, 161)
    rows = replace(rows, prompt=replace(rows.prompt, positions=size.family.positions(rows.prompt.image_mask, [])))
    estimated = activations(size, spec, PackedShape(1, 2, Lengths(288, 160)), True, size.layers).after_head
    measured = saved_by_the_decoder(size.family, [rows])
    print(f"{name}: estimated {estimated / 2**20:.1f}, measured {measured / 2**20:.1f} MiB")
    assert estimated == pytest.approx(measured, rel=0.07)


def test_a_tower_of_fixed_tiles_is_counted_by_whole_tiles(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["gemma3"]))
    _, spec, size = sized({f"{MODEL}.path": tmp_path, f"{MODEL}.freeze": "[vision,aligner]"})

    def in_tower(prompt):
        return activations(size, spec, PackedShape(1, 2, Lengths(prompt, 8)), False, size.layers).in_tower

    assert in_tower(10) == pytest.approx(in_tower(97)) and in_tower(98) == pytest.approx(2 * in_tower(97))


@pytest.mark.slow
def test_the_native_engines_cache_has_pages_for_attention_and_states_for_delta_nets(
    train, one_step, checkpoint, monkeypatch
):
    held, free = set(), NativeEngine._free_if_idle

    def watched(engine):
        pages, states = (sum(own.nbytes for own in tensors) for tensors in (engine.cache.layers, engine.states.tensors))
        held.add((pages / engine.cache.size, states))
        free(engine)

    monkeypatch.setattr(NativeEngine, "_free_if_idle", watched)
    settings = {f"{MODEL}.path": checkpoint("tiny_qwen35"), f"{ROLLOUT}.ignore_eos": True}
    train(settings)
    ((per_page, states),) = held
    config, spec, size = sized(one_step | settings)
    planned = engine_footprint(config, spec, size, 1, Lengths(PAGE_SIZE, 8), 0.5, 2**34).working.kv_cache
    assert planned == GROWTH * (4 + 12) * per_page + states  # A page for each of 4 prompts and 12 responses.


@pytest.mark.slow
def test_the_engines_size_must_divide_the_delta_nets_key_heads(plan):
    settings = {"model": "qwen35_122b", "device": "gpu", f"{ROLLOUT}.tensor_model_parallel_size": 32}
    result = plan(NO_DATA | settings | {f"{ROLLOUT}.engine_kwargs.vllm.mm_encoder_tp_mode": "data"})
    assert result.status == 2 and "is 32, which does not divide the delta nets' key heads, 16." in result.err
    assert "MLP width" not in result.section("Rules") and "shared expert's width, 1024" in result.section("Rules")
    assumed = result.section("Sizes that were assumed")
    assert "36 layers, 16 key heads of 128, 64 value heads of 128" in assumed and "27 blocks of width 1152" in assumed
