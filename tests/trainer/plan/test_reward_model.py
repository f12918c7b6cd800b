"""What the plan says of a reward model, and which ones it refuses."""

import shutil

import pytest
import torch

from tests.support.plans import NO_DATA
from tests.support.reward_models import RM, TEMPLATE, change_json, change_tensors, enabled, write_llama, write_vlm
from tests.support.runs import ACTOR, FSDP, MODEL

SERVER = f"{RM}.rollout"
JUDGE = {"reward.functions": "[judge]"}
TRUNCATION = '{"direction": "Right", "max_length": 9, "strategy": "LongestFirst", "stride": 0}'
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def plan_step(plan, one_step, monkeypatch):
    """Plans `one_step`, with changes. It leaves out the rewards' trial, which starts processes."""
    monkeypatch.setattr("trainer.plan.reward_check.check_rewards", lambda preflight: [])
    return lambda changes: plan({"device": "cpu", **one_step, **changes})


def test_any_key_is_accepted_while_the_model_is_off(plan_step):
    older = {"model.path": "~/models/absent", "rollout.name": "trtllm", "strategy": "megatron", "n_gpus_per_node": 0}
    older |= {"model.fsdp_config.param_offload": True, "ulysses_sequence_parallel_size": 3, "enable": False}
    older |= {"enable_resource_pool": True, "nnodes": 4, "num_workers": 8, "model.use_remove_padding": True}
    result = plan_step({f"reward_model.{key}": value for key, value in older.items()})
    assert result.status == 0
    assert "reward" not in result.section("Layout") + result.section("Memory")
    assert "use_remove_padding" in result.section("Keys that are accepted")


def without_template(folder):
    (folder / "chat_template.jinja").unlink()


def without_system_role(folder):
    check = "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    (folder / "chat_template.jinja").write_text(check + TEMPLATE)


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "changes", "cause"),
    [
        (lambda folder: write_llama(folder, "LlamaForCausalLM"), {}, "has no trained scalar head: its files lack"),
        (lambda folder: change_tensors(folder, {"score.weight": None}), {}, "lack score.weight"),
        (lambda folder: change_tensors(folder, {"score.weight": torch.zeros(1, 64)}), {}, "is all zeros"),
        (lambda folder: change_tensors(folder, {"score.weight": torch.ones(2, 64)}), {}, "of shape [2, 64]"),
        (lambda folder: write_llama(folder, num_labels=3), {}, "has 3 labels"),
        (lambda folder: change_json(folder / "config.json", auto_map={"AutoModel": "a.B"}), {}, "code of its own"),
        (lambda folder: change_json(folder / "config.json", model_type="unheard_of"), {}, "that Transformers has"),
        (lambda folder: change_json(folder / "config.json", hidden_size="wide"), {}, "Cannot read the config"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), {}, "Cannot load the tokenizer"),
        (without_template, {}, "has no chat template"),
        (without_system_role, {"data.system_prompt": "Be brief."}, "System role not supported"),
        (cut_short, {}, "Cannot read the weights"),
        (cut_short, {"reward.custom_reward_function.path": __file__}, "Cannot read the weights"),
        (None, JUDGE, "cannot write a judge's verdict"),
        (None, {"reward.functions": "[math]"}, "No reward would use"),
        (None, JUDGE | {"reward.kwargs.judge.base_url": "http://127.0.0.1:9/v1"}, "No reward would use"),
        (None, JUDGE | {f"{SERVER}.name": "native"}, "Make it vllm or sglang"),
        (None, {f"{RM}.model_path": None}, "needs a model"),
        (None, {f"{RM}.enable": False, "reward.functions": "[reward_model]"}, "none is started"),
        (None, {f"{RM}.enable_resource_pool": True, "trainer.executor": "inline"}, "has one rank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_give_the_reward_is_refused(plan_step, llama, tmp_path, damage, changes, cause):
    folder = shutil.copytree(llama, tmp_path / "rm")
    if damage:
        damage(folder)
    result = plan_step(enabled(folder) | changes)
    assert result.status == 2
    assert cause in result.err


@slow
def test_the_actor_itself_is_no_reward_model(plan_step, checkpoint):
    assert "has no trained scalar head" in plan_step(enabled(checkpoint())).err


@slow
@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("tokenizer.json", lambda text: text.replace('"truncation": null', '"truncation": ' + TRUNCATION), None),
        ("chat_template.jinja", lambda text: "You are a critic." + text, "in its chat template"),
        ("tokenizer.json", lambda text: text.replace('"a":', '"ab":'), "in its tokenizer"),
        ("processor_config.json", lambda text: text.replace("65536", "32768"), "in its image settings"),
    ],
)
def test_only_the_actors_processor_gives_the_group_path(plan_step, checkpoint, tmp_path, file, change, reason):
    folder = write_vlm(tmp_path / "rm", checkpoint())
    before = (folder / file).read_text()
    assert (folder / file).write_text(change(before)) and change(before) != before
    result = plan_step(enabled(folder) | {f"{SERVER}.max_num_seqs": 3})
    assert ("reward_model FSDP2" in result.section("Layout")) == (not reason)
    assert (
        not reason or f"not shown the rows' images and videos, since it differs from the actor {reason}" in result.out
    )
    assert "have no effect: rollout.max_num_seqs" in result.section("Warnings")


@pytest.fixture
def plan_8b(plan, llama, tmp_path, monkeypatch):
    """Plans Qwen3-VL-8B on GPUs, with a reward model of Llama 3 8B's dimensions whose weights are not read."""
    monkeypatch.setattr("trainer.layout.reward_model.RewardModel.check_weights", lambda self: None)
    folder = shutil.copytree(llama, tmp_path / "rm")
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
    # Left to the plan, these would take up whatever memory the reward model leaves.
    fixed = {f"{MODEL}.enable_gradient_checkpointing": True, f"{ACTOR}.ppo_max_token_len_per_gpu": 8192}
    fixed |= {f"{FSDP}.reshard_after_forward": True, f"{FSDP}.use_no_sync_for_gradient_accumulation": False}

    def run(architecture, changes):
        change_json(folder / "config.json", architectures=[architecture], **sizes)
        return plan({**NO_DATA, "device": "gpu", "model": "qwen3vl_8b", **fixed, **enabled(folder), **changes})

    return run


@exhaustive
def test_a_text_model_takes_its_weights_in_every_phase_unless_it_is_offloaded(plan_8b):
    kind, weights = "LlamaForSequenceClassification", 7_504_924_672 * 2 / 2**30
    kept, offloaded = (plan_8b(kind, {f"{RM}.fsdp_config.param_offload": value}) for value in (False, True))
    in_fp32 = plan_8b(kind, {f"{SERVER}.dtype": "float32"})
    for phase in ("generation", "actor's update"):
        assert kept.memory(phase)["weights"] - offloaded.memory(phase)["weights"] == pytest.approx(weights, abs=0.02)
        assert in_fp32.memory(phase)["weights"] - kept.memory(phase)["weights"] == pytest.approx(weights, abs=0.02)
    assert kept.memory("reward model") == offloaded.memory("reward model")


@slow
def test_a_server_takes_its_fraction_while_it_is_awake(plan_8b):
    def served(**changes):
        return plan_8b("LlamaForCausalLM", JUDGE | {f"{RM}.{key}".replace("__", "."): changes[key] for key in changes})

    asleep = served(rollout__tensor_model_parallel_size=2)
    assert "reward_model served by vllm, 4 x TP 2" in asleep.section("Layout")
    use = asleep.memory("reward model")
    assert (use["engine"], use["engine"] + use["cache"]) == pytest.approx((8_030_261_248 / 2**30, 40), abs=0.02)
    assert "lowered" not in asleep.out

    awake = served(rollout__free_cache_engine=False, rollout__gpu_memory_utilization=0.4)
    assert awake.memory("actor's update")["total"] - asleep.memory("actor's update")["total"] == pytest.approx(
        32, abs=0.02
    )
    assert "The engine's share is lowered" in awake.out

    apart = served(enable_resource_pool=True, nnodes=2, n_gpus_per_node=4, rollout__gpu_memory_utilization=0.9)
    assert "GPU 8 to 15, on 2 x 4" in apart.section("Layout")
    assert apart.memory("reward model")["total"] == pytest.approx(72, abs=0.02)


@exhaustive
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"gpu_memory_utilization": 0.1}, "needs 15.5 GiB for its weights and one request"),
        ({"gpu_memory_utilization": 0.1, "response_length": 6000}, "needs 15.9 GiB"),
        ({"gpu_memory_utilization": 0.1, "prompt_length": 9000, "quantization": "fp8"}, "needs 8.5 GiB"),
        ({"gpu_memory_utilization": 0.95}, "server and the idle roles take"),
        ({"tensor_model_parallel_size": 16}, "does not divide the ranks of a node"),
    ],
)
def test_a_server_that_cannot_fit_is_refused_with_a_fix(plan_8b, changes, cause):
    settings = JUDGE | {f"{SERVER}.{key}": value for key, value in changes.items()}
    result = plan_8b("LlamaForCausalLM", settings)
    assert cause in result.err
    assert plan_8b("LlamaForCausalLM", settings | result.fixes[0]).status == 0


@slow
def test_the_plan_lists_what_needs_the_server_as_not_checked(plan, one_step, tmp_path):
    folder = write_llama(tmp_path / "rm", "LlamaForCausalLM")
    changes = {"reward.functions": "[judge,format]", f"{SERVER}.python": tmp_path / "absent", "reward.timeout_s": None}
    result = plan({"device": "cpu", **one_step, **enabled(folder), **changes})
    assert result.status == 0
    assert f"Correct {SERVER}.python" in result.section("Not checked")
    assert "The reward judge: not checked" in result.section("Not checked")
    assert "format: 1 and 1" in result.section("Rewards") and "judge" not in result.section("Rewards")
    assert "no more than a wrong one" not in result.out  # The judge may tell them apart.
