"""A scalar-head reward model's scores, against plain Transformers."""

import shutil

import pytest
import torch
import transformers
from torch.nn.modules.module import register_module_forward_pre_hook

from tests.support import scores
from tests.support.episodes import with_environment
from tests.support.processes import workers_of
from tests.support.reward_models import (
    RM,
    change_json,
    change_tensors,
    enabled,
    grouped_scores,
    text_scores,
    vlm_scores,
    write_llama,
    write_vlm,
)
from tests.support.runs import MODEL, RANKS, ROLLOUT, Run, as_arguments, command, read_lines
from tests.support.samples import RECORDS, TEXT_RECORDS, record, write_records
from workers.models.families.any_model import Classifier
from workers.models.value_model import ValueModel

QWEN_CLOSING, SMOLVLM_CLOSING = "<|im_end|>\n", "<end_of_utterance>\nAssistant:"
OWN_POOL = {RANKS: 1, f"{RM}.enable_resource_pool": True, f"{RM}.n_gpus_per_node": 2}
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture(scope="module")
def vlm(checkpoint, tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vlm"), checkpoint())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def passes():
    """The inputs of each forward pass of a reward model in this process."""
    seen = []

    def before_forward(module, inputs):
        if isinstance(module, ValueModel | Classifier):
            seen.append(inputs[0])

    with register_module_forward_pre_hook(before_forward):
        yield seen


def assert_scores(lines, expected):
    assert max(expected) - min(expected) > 0.1
    assert [line["score"] for line in lines] == pytest.approx(expected, abs=1e-4)


def test_the_group_path_closes_each_turn_and_computes_each_prompt_once(train, checkpoint, vlm, passes, tmp_path):
    """The actor ends its turns with the real stop token, which the template's closing tokens must not repeat."""
    actor = shutil.copytree(checkpoint(), tmp_path / "actor")
    tokenizer = transformers.AutoTokenizer.from_pretrained(actor)
    stop = tokenizer.eos_token_id
    change_json(actor / "generation_config.json", eos_token_id=[stop])
    model = transformers.AutoModelForImageTextToText.from_pretrained(actor)
    model.lm_head.weight.data[stop] *= 3
    model.save_pretrained(actor)
    run = train(enabled(vlm) | {f"{MODEL}.path": actor, f"{ROLLOUT}.n": 6})
    lines = run.rollouts()
    assert {line["response_ids"][-1] == stop for line in lines} == {True, False}
    assert_scores(lines, grouped_scores(vlm, RECORDS, lines))
    (metrics,) = run.metrics
    assert metrics["rewards/reward_model/mean"] == pytest.approx(sum(line["score"] for line in lines) / len(lines))
    assert metrics["actor/grad_norm"] > 0
    prompts = {line["group"]: len(line["prompt_ids"]) for line in lines}
    replies = sum(len(tokenizer.encode(line["output"] + QWEN_CLOSING)) for line in lines)
    assert sum(len(packed.inputs.token_ids) for packed in passes) == sum(prompts.values()) + replies
    assert sum(len(packed.inputs.images) for packed in passes) == sum(len(row["images"]) for row in RECORDS)


@slow
@pytest.mark.parametrize(
    ("family", "closing"),
    [
        pytest.param("tiny_qwen25vl", QWEN_CLOSING, marks=exhaustive),
        pytest.param("tiny_qwen3vl_moe", QWEN_CLOSING, marks=exhaustive),
        ("tiny_smolvlm", SMOLVLM_CLOSING),
    ],
)
def test_each_family_on_the_group_path_with_a_bias(train, checkpoint, tmp_path, passes, family, closing):
    folder = write_vlm(tmp_path / "rm", checkpoint(family), bias=True)
    changes = {f"{MODEL}.path": checkpoint(family), f"{RM}.micro_batch_size_per_gpu": 2}
    lines = train(enabled(folder) | changes).rollouts()
    assert_scores(lines, grouped_scores(folder, RECORDS, lines, closing))
    assert max(packed.padded_shape[0] for packed in passes) == 2


@slow
def test_a_classifier_of_a_text_only_actors_family_takes_the_group_path(train, checkpoint, passes, tmp_path):
    actor = checkpoint("tiny_qwen3")
    folder = shutil.copytree(actor, tmp_path / "rm")
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(actor, num_labels=1).save_pretrained(folder)
    job = {f"{MODEL}.path": actor, "data.train_files": write_records(tmp_path / "rows.parquet", TEXT_RECORDS)}
    lines = train(enabled(folder) | job).rollouts()
    assert passes and all(hasattr(packed, "layout") for packed in passes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = ([*line["prompt_ids"], *tokenizer.encode(line["output"] + QWEN_CLOSING)] for line in lines)
    assert_scores(lines, vlm_scores(folder, [{"input_ids": torch.tensor([chat])} for chat in chats]))


def test_a_text_model_is_given_its_own_template_under_the_older_keys(train, llama, passes, caplog, tmp_path):
    """Its settings files are saved as a Windows editor would."""
    folder = shutil.copytree(llama, tmp_path / "rm")
    for file in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    older = {"reward_model.enable": True, "reward_model.model.path": folder, "reward_model.micro_batch_size_per_gpu": 5}
    lines = train(older | {"reward.custom_reward_function.path": None}).rollouts()
    assert_scores(lines, text_scores(llama, RECORDS, lines))
    assert list(map(len, passes)) == [5, 5, 2]
    assert "not shown the rows' images" in caplog.text


@slow
def test_a_text_model_without_a_padding_token_reads_the_prefix_up_to_a_length_limit(train, tmp_path):
    folder = write_llama(tmp_path / "rm", pad_token_id=None)
    lines = train(enabled(folder) | {f"{RM}.max_length": 36, "data.response_prefix": "So"}).rollouts()
    lines = [line | {"output": "So" + line["output"]} for line in lines]
    assert_scores(lines, text_scores(folder, RECORDS, lines, max_length=36))
    assert text_scores(folder, RECORDS, lines) != text_scores(folder, RECORDS, lines, max_length=36)


@slow
@pytest.mark.parametrize("family", ["tiny_qwen25vl", pytest.param("tiny_smolvlm", marks=exhaustive)])
def test_a_vlm_of_another_family_is_given_text(train, checkpoint, tmp_path, passes, family):
    folder = write_vlm(tmp_path / "rm", checkpoint(family), bias=True)
    by_tokens = {f"{RM}.micro_batch_size_per_gpu": 1, f"{RM}.use_dynamic_bsz": True}
    lines = train(enabled(folder) | by_tokens | {f"{RM}.forward_max_token_len_per_gpu": 200}).rollouts()
    assert_scores(lines, text_scores(folder, RECORDS, lines, parts=True))
    assert max(map(len, passes)) > 1 and max(token_ids.numel() for token_ids in passes) <= 200


def test_it_is_weighed_and_routed_beside_a_rule_in_training_and_validation(train, vlm, tmp_path):
    records = [record("What is 3 + 4?", source="open"), *RECORDS[:2], record("Describe it.", source="open")]
    file = write_records(tmp_path / "rows.parquet", records)
    changes = {"reward.functions": f"[{scores.__file__}:compute_score,reward_model]", "reward.weights": "[1,0.5]"}
    changes |= {"reward.routes.reward_model.data_source": "open", "data.train_files": file, "data.val_files": file}
    # Two of the validation batches have nothing for the model.
    run = train(enabled(vlm) | changes | {"trainer.validation_data_dir": tmp_path / "val", "data.val_batch_size": 1})
    for lines in (run.rollouts(), read_lines(tmp_path / "val/0.jsonl")):
        rule = [scores.compute_score(line["output"]) for line in lines]
        model = grouped_scores(vlm, records, lines)
        routed = [0.5 * score * (line["row"] in (0, 3)) for line, score in zip(lines, model, strict=True)]
        assert_scores(lines, [sum(parts) for parts in zip(rule, routed, strict=True)])


ASYNC = {"trainer.v1.trainer_mode": "separate_async", "actor_rollout_ref.hybrid_engine": False, RANKS: 1}
SHARDED = {RANKS: 2, f"{RM}.fsdp_config.param_offload": True, f"{RM}.fsdp_config.ulysses_sequence_parallel_size": 2}


@slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        pytest.param("vlm", SHARDED | {"algorithm.filter_groups.enable": True}, id="sharded-dynamic_sampling"),
        pytest.param("vlm", OWN_POOL | {"algorithm": "remax"}, id="own_pool-remax"),
        pytest.param("llama", ASYNC | {"rollout_correction": "token_is"}, id="text-async", marks=exhaustive),
        pytest.param("llama", OWN_POOL, id="text-own_pool", marks=exhaustive),
    ],
)
def test_placements_and_algorithms(train, request, kind, changes):
    folder = request.getfixturevalue(kind)
    run = train(enabled(folder) | changes | {"trainer.total_training_steps": 2})
    lines = run.rollouts(1) + run.rollouts(2)
    plain = grouped_scores(folder, RECORDS, lines) if kind == "vlm" else text_scores(folder, RECORDS, lines)
    assert_scores(lines, plain)


@exhaustive
def test_a_pool_of_its_own_under_ray(one_step, vlm, tmp_path):
    settings = {"device": "cpu", **one_step, **enabled(vlm), **OWN_POOL, "reward.num_workers": 1}
    settings |= {"trainer.default_local_dir": tmp_path, "trainer.rollout_data_dir": tmp_path / "rollouts"}
    result = command(*as_arguments(settings))
    assert result.returncode == 0, result.stderr
    lines = Run(tmp_path).rollouts()
    assert_scores(lines, grouped_scores(vlm, RECORDS, lines))
    pids = [{own["pid"] for own in workers_of(tmp_path) if own["role"] == role} for role in ("actor", "reward_model")]
    assert (len(pids[0]), len(pids[1] - pids[0])) == (1, 2)


@slow
def test_a_score_that_is_no_number_ends_the_run_with_its_cause(train, llama, tmp_path, capsys):
    folder = shutil.copytree(llama, tmp_path / "rm")
    change_tensors(folder, {"model.norm.weight": torch.full([64], torch.nan)})
    train(enabled(folder), status=1)
    assert "The reward model gave nan" in capsys.readouterr().err


@exhaustive
def test_a_chat_over_the_models_context_is_a_failure(train, tmp_path, capsys):
    train(enabled(write_llama(tmp_path / "rm", max_position_embeddings=16)), status=1)
    assert "the model's context has 16" in capsys.readouterr().err


@slow
def test_a_text_model_that_lacks_a_tensor_is_refused(refused, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "rm")
    change_tensors(folder, {"model.norm.weight": None})
    assert "such as model.norm.weight" in refused(enabled(folder))


@pytest.mark.parametrize("kind", [pytest.param("vlm", marks=slow), pytest.param("llama", marks=exhaustive)])
def test_an_episode_is_one_reply_and_a_step_may_finish_none(train, request, kind):
    model, settings = (
        request.getfixturevalue(kind),
        with_environment("Endless", max_assistant_turns=2, max_tokens_per_turn=1),
    )
    settings |= {f"{ROLLOUT}.partial_tokens": 1, "rollout_correction": "token_is", "trainer.total_training_steps": 2}
    run = train(enabled(model) | settings | {f"{ROLLOUT}.n": 2})
    lines = run.rollouts(2)
    assert not run.rollouts(1) and all("See 11." in line["output"] for line in lines)
    assert_scores(lines, (grouped_scores if kind == "vlm" else text_scores)(model, RECORDS, lines))
