"""What is refused before a job with a teacher starts, and what the plan counts for it."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.distillation import LOSS, taught_by
from tests.support.plans import NO_DATA
from tests.support.runs import ROLLOUT
from tests.support.samples import RECORDS, write_records
from trainer.checkpoints.inputs import input_fingerprints

exhaustive = pytest.mark.exhaustive
TEACHERS = "distillation.teacher_models"


@pytest.fixture
def edited(checkpoint, tmp_path):
    """A copy of the student, after a change to one of its JSON files."""

    def folder_with(name, change):
        folder = shutil.copytree(checkpoint(), tmp_path / "teacher")
        change(content := json.loads((folder / name).read_text()))
        (folder / name).write_text(json.dumps(content))
        return folder

    return folder_with


def test_other_weights_at_a_teachers_path_change_its_fingerprint(check, one_step, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "teacher")
    before = input_fingerprints(check(one_step["data.train_files"], taught_by(folder)))
    file = next(folder.glob("*.safetensors"))
    save_file({name: weight + 1 for name, weight in load_file(file).items()}, file, {"format": "pt"})
    now = input_fingerprints(check(one_step["data.train_files"], taught_by(folder)))
    assert [name for name in now if now[name] != before[name]] == ["the weights of the teacher teacher_model"]


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("tokenizer.json", swap_two_tokens, "is 'a' to the student's tokenizer, and 'b' to its own"),
        ("processor_config.json", lambda own: own["image_processor"].update(image_mean=[0.1] * 3), "normalizes"),
        ("config.json", lambda own: own["vision_config"].update(spatial_merge_size=1), "its merge size is 1"),
        ("config.json", lambda own: own["vision_config"].update(patch_size=14), "other image tokens, pixels or"),
        ("config.json", lambda own: own["text_config"].update(vocab_size=300), "it embeds 300 tokens"),
        ("config.json", lambda own: own["text_config"].update(vocab_size=328), "teacher_model.model_path at a whole"),
    ],
    ids=["tokens", "pixels", "merge", "patch", "vocabulary", "weights"],
)
def test_a_teacher_that_reads_otherwise_is_refused(refused, edited, name, change, cause):
    assert cause in refused(taught_by(edited(name, change)))


@exhaustive
def test_a_teacher_of_another_family_is_refused(refused, checkpoint):
    assert "it is a Qwen2.5-VL model" in refused(taught_by(checkpoint("tiny_qwen25vl")))


def test_every_conflict_is_listed(refused, checkpoint):
    settings = taught_by(checkpoint(), loss_mode="k1", use_task_rewards=False) | {"algorithm": "remax"}
    settings |= {f"{TEACHERS}.other.modelpath": "x", f"{TEACHERS}.third.model_path": checkpoint()}
    message = refused(settings | {"distillation.n_gpus_per_node": 1, "trainer.executor": "inline"})
    for cause in ("Did you mean model_path", "other has no model", "its own value", "depend on the teacher"):
        assert cause in message
    assert "Set distillation.nnodes" in message and "Use algorithm=grpo" in message


@exhaustive
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{TEACHERS}.teacher_model.model_path": None}, "needs a teacher"),
        ({f"{TEACHERS}.teacher_model.model_path": "/no/teacher"}, "There is no folder /no/teacher"),
        ({f"{LOSS}.loss_mode": "jsd", "strategy": "megatron"}, "all logits of a token on one rank"),
        ({f"{LOSS}.loss_mode": "jsd", "distillation.advantage_coef": 1}, "replaces the distillation loss"),
        ({f"{LOSS}.loss_mode": "jsd_topk", f"{LOSS}.topk": 1}, "any two models agree"),
        ({f"{LOSS}.loss_mode": "forward_kl_topk", f"{LOSS}.topk": 321}, "more than the 320 tokens"),
    ],
    ids=str,
)
def test_other_refusals(refused, checkpoint, changes, cause):
    assert cause in refused(taught_by(checkpoint()) | changes)


def test_rows_that_no_teacher_can_take_are_refused(refused, checkpoint, tmp_path):
    records = [row | {"data_source": key, "teacher_prompt": "Hint"} for row, key in zip(RECORDS, "abca", strict=True)]
    settings = {"distillation.enabled": True, "data.train_files": write_records(tmp_path / "rows.parquet", records)}
    for name in "ab":
        settings |= {f"{TEACHERS}.{name}.key": name, f"{TEACHERS}.{name}.model_path": checkpoint()}
    message = refused(settings)
    assert "No teacher has the key 'c'" in message and "column teacher_prompt" in message


def test_the_plan_warns_of_what_may_surprise(plan, one_step, edited):
    teacher = edited("generation_config.json", lambda own: own.update(eos_token_id=[7]))
    settings = taught_by(teacher, topk=3) | {f"{TEACHERS}.teacher_model.inference.name": "vllm"}
    result = plan(one_step | settings | {"device": "cpu", f"{ROLLOUT}.temperature": 0.7, "reward.timeout_s": None})
    assert result.status == 0
    for warning in ("token ids [7]", "whole pool: inference", "teacher_temperature=0.7", "keys choose: topk"):
        assert warning in " ".join(result.out.split())


@pytest.mark.slow
def test_the_plan_counts_the_teacher_and_its_head(plan):
    job = {**NO_DATA, "model": "qwen3vl_2b", "device": "gpu", "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": 8192}
    alone, taught = plan(job), plan(job | taught_by("Qwen/Qwen3-VL-32B-Instruct", loss_mode="jsd"))
    teacher, head = 33.36e9 * 2 / 8 / 2**30, 151936 * 5120 * 2 / 2**30
    added = taught.memory("actor's update")["weights"] - alone.memory("actor's update")["weights"]
    assert added == pytest.approx(teacher + head, abs=0.03)
    assert taught.memory("teacher's pass")["weights"] > teacher
    assert "teacher" not in alone.out and "32B" in taught.section("Sizes that were assumed")


@exhaustive
def test_the_plan_proposes_room_for_a_teacher_that_does_not_fit(plan):
    job = {**NO_DATA, "model": "qwen3vl_2b", "device": "gpu", "trainer.n_gpus_per_node": 2}
    job |= taught_by("Qwen/Qwen3-VL-235B-A22B-Instruct")
    result = plan(job)
    assert result.status == 2 and "teacher's pass" in result.err
    assert plan(job | result.fixes[0]).status == 0
