"""What the checks choose and refuse for a text-only model."""

import shutil

import pytest
import transformers
from omegaconf import OmegaConf

from tests.support.plans import NO_DATA
from tests.support.runs import MODEL
from tests.support.samples import RECORDS, record, write_records

NO_REWARD = {"reward.custom_reward_function.path": None}
GSM8K = [
    record(
        f'What is 3 + {n}? Let\'s think step by step and output the final answer after "####".',
        [],
        f"{3 + n}",
        "openai/gsm8k",
    )
    for n in range(4)
]


@pytest.fixture
def job(checkpoint, tmp_path):
    return {f"{MODEL}.path": checkpoint("tiny_qwen3"), "data.train_files": write_records(tmp_path / "a.parquet", GSM8K)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["data_source"]),
        ({"reward": "geo3k"}, ["geo3k"]),
        ({"reward.functions": "[geo3k]"}, ["geo3k"]),
        ({"reward.functions": "[auto,boxed_format]"}, ["data_source", "boxed_format"]),
    ],
    ids=str,
)
def test_the_reward_goes_by_data_source_unless_one_is_named(check, job, settings, expected):
    checked = check(job["data.train_files"], job | NO_REWARD | settings)
    assert [spec.label for spec in checked.rewards] == checked.config.reward.functions == expected


def test_a_model_that_reads_images_keeps_geo3k_on_the_same_rows(check, job):
    assert check(job["data.train_files"], NO_REWARD).config.reward.functions == ["geo3k"]


@pytest.mark.slow
def test_a_recipes_reward_wins_and_the_plan_tries_verls_scorer(plan, one_step, job, tmp_path):
    settings = one_step | job | NO_REWARD | {"device": "cpu", "reward.timeout_s": None}
    scores = plan(settings).section("Rewards")
    assert "#### 3" in scores and "data_source: 1 and 0; 1 and 0; 1 and 0" in scores
    (tmp_path / "mine.yaml").write_text("reward: {functions: [geo3k]}")
    assert "geo3k: " in plan(settings | {"recipe": tmp_path / "mine.yaml"}).section("Rewards")


@pytest.mark.slow
def test_a_run_on_verls_gsm8k_rows_saves_its_reward(train, job):
    run = train(job | NO_REWARD)
    assert run.metrics[0]["rewards/data_source/mean"] == 0
    assert not any(count for key, count in run.metrics[0].items() if key.startswith("rewards/failures"))
    assert OmegaConf.load(run.folder / "config.yaml").reward.functions == ["data_source"]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["data.train_files", "data.val_files"])
def test_a_source_without_a_scorer_is_refused_wherever_its_rows_are(refused, job, tmp_path, key):
    rows = write_records(tmp_path / "mixed.parquet", [*GSM8K, record("What is 1 + 1?", [], "2", "mine")])
    assert "no reward for the data_source 'mine'" in refused(job | NO_REWARD | {key: rows})


@pytest.mark.parametrize(("settings", "is_named"), [({}, False), ({"reward": "geo3k"}, True)])
def test_a_plan_without_the_model_does_not_guess_its_reward(plan, settings, is_named):
    result = plan({f"{MODEL}.path": "/elsewhere/model", "data.train_files": "/elsewhere/a.parquet"} | settings)
    assert ("The reward is geo3k" in result.out) == is_named


@pytest.mark.parametrize("skips", [False, True])
def test_rows_with_images_are_refused(refused, job, tmp_path, skips):
    rows = write_records(tmp_path / "images.parquet", [RECORDS[0]] * 4)
    message = refused(job | {"data.train_files": rows, "data.skip_bad_rows": skips})
    assert "row 0: the row has an image, and Qwen3 reads only text" in message and "Raise that limit" not in message


def test_the_default_data_is_refused_without_being_read(plan, job):
    result = plan({f"{MODEL}.path": job[f"{MODEL}.path"], "device": "cpu", "data.skip_bad_rows": True})
    assert result.status == 2 and "reads only text, and every row of hiyouga/geometry3k" in result.err


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_frozen_language_model_leaves_nothing_to_train(refused, job, lora_rank):
    assert "nothing would train" in refused(job | {f"{MODEL}.freeze": "[language]", f"{MODEL}.lora_rank": lora_rank})


def test_keys_for_images_are_listed_and_the_tower_is_not_mentioned(plan, job, checkpoint):
    keys = {"data.max_pixels": 4096, f"{MODEL}.freeze": "[vision]", f"{MODEL}.feature_cache_gb": 1}
    settings = NO_DATA | keys | {"device": "gpu"}
    result = plan(settings | {f"{MODEL}.path": job[f"{MODEL}.path"]})
    (line,) = result.section("Keys that are accepted").splitlines()
    assert line.strip() == f"max_pixels, {MODEL}.freeze, feature_cache_gb: the model reads only text."
    assert not any(word in result.out.replace(line, "") for word in ("tower", "pixels", "vision"))
    assert not plan(settings | {f"{MODEL}.path": checkpoint()}).section("Keys that are accepted")


def test_a_critic_must_give_the_actors_ids_the_same_meaning(check, refused, job, checkpoint, tmp_path):
    def with_critic(folder):
        return job | {"algorithm.adv_estimator": "gae", "critic.model.path": folder}

    message = refused(with_critic(checkpoint("tiny_llama")))
    assert "is '<|endoftext|>' to the actor's tokenizer, and '<|begin_of_text|>' to its own" in message
    bare = shutil.copytree(checkpoint("tiny_qwen25"), tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "has no tokenizer" in refused(with_critic(bare))

    # Qwen3 has added tokens where Qwen2.5 has none.
    actor = shutil.copytree(checkpoint("tiny_qwen3"), tmp_path / "actor")
    tokenizer = transformers.AutoTokenizer.from_pretrained(actor)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(actor)
    settings = with_critic(checkpoint("tiny_qwen25")) | {f"{MODEL}.path": actor}
    assert check(job["data.train_files"], settings).models["critic"].builder.pretrained.family.name == "qwen2"
