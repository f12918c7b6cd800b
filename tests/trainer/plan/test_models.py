"""Every published model: its figures, its layout, and its plan."""

import itertools
import re

import pytest
import torch
import transformers

from conf.architectures import ARCHITECTURES, architecture_of
from tests.support.plans import NO_DATA
from tests.support.runs import ACTOR, FSDP, MODEL, RANKS, ROLLOUT, as_arguments
from tests.support.workloads import WORKLOADS
from trainer.cli.compose import compose_runs
from trainer.main_ppo import main
from workers.device import Device
from workers.models.families.loading import family_from_json
from workers.rollout.native.onednn import can_prepack

# Billions, vision included, from the published configs.
PUBLISHED = {
    **{"qwen3vl_2b": 2.13, "qwen3vl_4b": 4.44, "qwen3vl_8b": 8.77, "qwen3vl_32b": 33.4, "qwen3vl_30b": 31.1},
    **{"qwen3vl_235b": 235.7, "qwen25vl_3b": 3.75, "qwen25vl_7b": 8.29, "qwen25vl_32b": 33.5, "qwen25vl_72b": 73.4},
}
# Billions in the decoder, which is what these models' names count. Qwen3's decimals are from its model cards.
NEWER = {"qwen3_0_6b": 0.6, "qwen3_1_7b": 1.7, "qwen3_4b": 4.0, "qwen3_8b": 8.2, "qwen3_14b": 14.8, "qwen3_32b": 32.8}
NEWER |= {"qwen3_30b": 30.5, "qwen3_235b": 235, "qwen35_0_8b": 0.8, "qwen35_2b": 2, "qwen35_4b": 4, "qwen35_9b": 9}
NEWER |= {"qwen35_27b": 27, "qwen35_35b": 35, "qwen35_122b": 122, "qwen35_397b": 397}
NEWER_IN_CI = {("qwen35_35b", "gpu", "vllm", "fsdp2"), ("qwen3_235b", "npu", "sglang", "megatron")}
GEO3K_LENGTHS = {"data.max_prompt_length": 1024, "data.max_response_length": 2048}
VARIANTS = list(itertools.product(("gpu", "npu"), ("vllm", "sglang"), ("fsdp2", "megatron")))
IN_CI = {("gpu", "vllm", "megatron"), ("npu", "sglang", "fsdp2")}


def tier(model, *variant):
    in_ci = variant in IN_CI if model in PUBLISHED else (model, *variant) in NEWER_IN_CI
    return pytest.mark.slow if in_ci else pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("model", "device", "engine", "strategy"),
    [pytest.param(model, *variant, marks=tier(model, *variant)) for model in PUBLISHED | NEWER for variant in VARIANTS],
)
def test_each_model_passes_the_plan_and_has_its_published_size(plan, model, device, engine, strategy):
    settings = {"model": model, "device": device, "rollout": engine, "strategy": strategy}
    result = plan({**NO_DATA, **GEO3K_LENGTHS, **settings, f"{ACTOR}.use_kl_loss": True})
    assert result.status == 0, result.err
    warnings = result.section("Warnings").splitlines()
    assert ["MindSpeed" in line for line in warnings] == [True] * ((device, strategy) == ("npu", "megatron"))
    assert result.fullest <= 0.95 * {"gpu": 80, "npu": 64}[device]
    (assert_whole_size if model in PUBLISHED else assert_decoder_size)(model, result.section("Layout"))


def assert_whole_size(model, layout):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**ARCHITECTURES[model].config_json())
        count = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    assert f"{count / 1e9:.2f}B parameters" in layout
    assert round(count / 1e9, len(str(PUBLISHED[model]).partition(".")[2])) == PUBLISHED[model]


def assert_decoder_size(model, layout):
    family = family_from_json(ARCHITECTURES[model].config_json())
    with torch.device("meta"):
        built = family.build_model()
    assert f"Qwen/{ARCHITECTURES[model].name}: " in layout
    billions = sum(weight.numel() for weight in family.parts(built)["language"]) / 1e9
    assert billions == pytest.approx(NEWER[model], abs=0.05 if isinstance(NEWER[model], float) else 0.7)


def test_every_architecture_has_a_known_size():
    assert ARCHITECTURES.keys() == PUBLISHED.keys() | NEWER.keys()


@pytest.mark.parametrize(
    "model",
    [
        *(pytest.param(model, marks=pytest.mark.slow) for model in ("qwen3vl_2b", "qwen25vl_3b", "qwen3vl_4b")),
        *(
            pytest.param(model, marks=pytest.mark.exhaustive)
            for model in ("qwen35_2b", "qwen35_4b", "qwen3_1_7b", "qwen3_4b")
        ),
    ],
)
def test_a_small_model_fits_one_card_with_a_reference(plan, model):
    result = plan({**NO_DATA, **GEO3K_LENGTHS, "model": model, "device": "gpu", RANKS: 1, f"{ACTOR}.use_kl_loss": True})
    assert result.status == 0
    assert result.fullest <= 0.95 * 80


@pytest.mark.slow
@pytest.mark.parametrize(("device", "size"), [("gpu", 80), ("npu", 64)])
@pytest.mark.parametrize("recipe", sorted(file.name.partition(".")[0] for file in WORKLOADS.glob("*.args")))
def test_each_recipe_fits(plan, recipe, device, size):
    result = plan({**NO_DATA, "recipe": recipe, "device": device})
    assert result.status == 0, result.err
    assert result.fullest <= 0.95 * size


def test_megatron_on_an_npu_draws_a_warning(plan):
    result = plan({**NO_DATA, "device": "npu", "strategy": "megatron"})
    assert result.status == 0 and "would be refused. On an NPU, Megatron needs" in result.section("Warnings")


def layout_of(settings):
    (config,) = compose_runs(as_arguments(settings))
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    engine = (rollout.tensor_model_parallel_size, rollout.gpu_memory_utilization)
    return config.trainer.nnodes, actor.strategy, actor.fsdp_config.fsdp_size, *engine


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"device": "gpu"}, (1, "fsdp2", 8, 4, 0.6)),
        ({"device": "npu"}, (2, "fsdp2", 16, 8, 0.8)),
        ({"trainer.device": "npu"}, (2, "fsdp2", 16, 8, 0.8)),
        ({"device": "cpu"}, (1, "fsdp2", -1, 1, 0.5)),
        ({"device": "npu", f"{ACTOR}.strategy": "megatron"}, (2, "megatron", -1, 8, 0.8)),
        ({"device": "npu", "model": "qwen3vl_235b"}, (8, "megatron", -1, 16, 0.7)),
        ({"device": "gpu", "model": "qwen3vl_235b", "strategy": "fsdp"}, (16, "fsdp2", -1, 16, 0.7)),
    ],
    ids=str,
)
def test_the_layout_follows_the_device_and_the_strategy(settings, expected):
    assert layout_of({"model": "qwen3vl_30b", **settings}) == expected


def test_auto_takes_the_layout_of_the_device_found(monkeypatch):
    monkeypatch.setattr("workers.device.count_devices", lambda kind: 8 * (kind == "npu"))
    assert layout_of({"model": "qwen3vl_30b"}) == (2, "fsdp2", 16, 8, 0.8)


def test_a_recipe_outranks_the_layout_of_a_typed_model_and_a_key_outranks_both(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "trainer: {nnodes: 4}\nactor_rollout_ref: {rollout: {gpu_memory_utilization: 0.3}}"
    )
    settings = {"model": "qwen3vl_30b", "device": "npu", "recipe": tmp_path / "mine.yaml"}
    assert layout_of({**settings, f"{ROLLOUT}.gpu_memory_utilization": 0.4}) == (4, "fsdp2", 16, 8, 0.4)


def test_each_run_of_a_sweep_has_its_own_layout_and_cfg_shows_it(capsys):
    runs = compose_runs(["-m", "model=qwen3vl_30b,qwen3vl_2b", "device=gpu,npu"])
    assert [config.actor_rollout_ref.actor.fsdp_config.fsdp_size for config in runs] == [8, 16, -1, -1]
    assert main(["model=qwen3vl_30b", "--cfg", "job", "device=npu", "--resolve", "-p", FSDP]) == 0
    assert "fsdp_size: 16" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "chosen", "expected"),
    [
        ("Qwen/Qwen3-VL-32B-Thinking", "qwen3vl_2b", "qwen3vl_32b"),
        ("/models/qwen2.5-vl-7b-instruct/", None, "qwen25vl_7b"),
        ("Qwen/Qwen3-8B", None, "qwen3_8b"),
        ("Qwen/Qwen3.5-0.8B-Base", "qwen3_8b", "qwen35_0_8b"),
        ("/models/mine", "qwen3vl_8b", "qwen3vl_8b"),
        ("Qwen/Qwen3-VL-8B-Instruct-FP8", None, None),
    ],
)
def test_a_known_name_wins_over_the_choice(path, chosen, expected):
    assert architecture_of(path, chosen) == ARCHITECTURES.get(expected)


def test_qwen3s_later_release_has_a_longer_context():
    names = ("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B-Instruct-2507")
    contexts = [architecture_of(name, None).config_json()["max_position_embeddings"] for name in names]
    assert contexts == [40_960, 262_144]


def test_a_checkpoint_at_hand_wins_over_the_figures_and_an_unknown_one_is_not_guessed(plan, checkpoint):
    def parameters(settings):
        result = plan({**NO_DATA, "device": "gpu", **settings})
        assert result.status == 0
        return re.findall(r"(\S+) parameters", result.out), result.section("Not checked")

    assert parameters({"model": "qwen3vl_4b", f"{MODEL}.path": checkpoint()})[0][0].endswith("M")
    assert parameters({"model": "qwen3vl_4b", f"{MODEL}.path": "/elsewhere/mine"})[0] == ["4.44B"]
    counts, unchecked = parameters({f"{MODEL}.path": "/elsewhere/mine"})
    assert not counts and "name its size with model=" in unchecked


@pytest.mark.slow
@pytest.mark.skipif(not can_prepack(Device("cpu", torch.float32)), reason="needs MKL and oneDNN")
def test_generation_on_cpu_counts_the_prepacked_weights_which_lora_does_without(plan):
    def engine(lora_rank):
        settings = {"model": "qwen3vl_2b", "device": "cpu", "rollout": "native", f"{MODEL}.lora_rank": lora_rank}
        return plan({**NO_DATA, **settings}).memory("generation")["engine"]

    layer, head = 2048 * (2048 + 1024 + 1024 + 2048 + 3 * 6144), 2048 * 151936
    assert engine(0) == round(4 * (28 * layer + head) / 2**30, 2)
    assert engine(8) == 0
