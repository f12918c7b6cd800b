"""Reward code in each framework's own form, unconverted."""

from dataclasses import replace

import pytest
from PIL import Image

from conf.errors import RunFailure
from tests.support.reading import group, write_json_lines
from trainer.rewards.requests import run_settings, tokenized_group
from workers.batch import Group, Response
from workers.object_ref import LocalRef
from workers.reward.worker import RewardWorker

KEY = "reward.custom_reward_function"


@pytest.fixture
def start(pool, reward_file):
    return lambda source, **settings: pool({**reward_file(source), "reward.timeout_s": None, **settings})


def with_problem(requests, **changes):
    problem = replace(requests[0].problem, **changes)
    return [replace(request, problem=problem) for request in requests]


ONE = "{'overall': 2.0 * (TEXT == ANSWER), 'accuracy': TEXT == ANSWER}"
FROM_DICT = ONE.replace("TEXT", "item['response']").replace("ANSWER", "item['ground_truth']")


@pytest.mark.parametrize(
    "source",
    [
        f"def compute_score(reward_inputs, weight=1): return [{FROM_DICT} for item in reward_inputs]",
        f"def compute_score(reward_input):\n    item = reward_input\n    return {FROM_DICT}",
        f"REWARD_TYPE = 'batch'\ndef compute_score(rows): return [{FROM_DICT} for item in rows]",
        f"REWARD_TYPE = 'sequential'\nasync def compute_score(item, **kwargs): return {FROM_DICT}",
        f"def compute_score(predict_str, ground_truth):\n  TEXT, ANSWER = predict_str, ground_truth\n  return {ONE}",
        f"def compute_score(predict, ground_truth, w=0):\n    TEXT, ANSWER = predict, ground_truth\n    return {ONE}",
        f"def compute_score(predicts, ground_truths): return [{ONE} for TEXT, ANSWER in zip(predicts, ground_truths)]",
    ],
)
def test_easyr1s_forms(start, source):
    rewards = start(source).rewards(group(["7", "8"]), group(["8"], answer="8"))
    assert [(reward.score, reward.details["acc"]) for reward in rewards] == [(2, 1), (0, 0), (2, 1)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def compute_score(reward_input): return {'overall': reward_input['response_length']}", [1, 2]),
        ("def compute_score(solution_str, ground_truth): return solution_str == ground_truth", [1, 0]),
        (
            "def compute_score(data_sources, solution_strs, ground_truths, extra_infos):\n"
            "    assert data_sources == ['tests'] * 2 and ground_truths == ['7'] * 2\n"
            "    return [{'score': int(text) + info['level']} for text, info in zip(solution_strs, extra_infos)]",
            [10, 83],
        ),
        ("def compute_score(completions, **_): return [int(c[0]['content']) for c in completions]", [7, 80]),
        ("def compute_score(completions, **_): return [int(c[-1].get('content')) for c in completions]", [7, 80]),
        ("def compute_score(completions): return [int(c[0]) + int(c[-1]) + int(c[:]) for c in completions]", [21, 88]),
        (
            "def compute_score(prompts, completions, level, **_):\n"
            "    return [len(p[-1]['content']) + n + int(c) for p, c, n in zip(prompts, completions, level)]",
            [18, 91],
        ),
        ("def compute_score(completion_ids, **_): return [len(ids) for ids in completion_ids]", [1, 2]),
        ("async def compute_score(*, completions, solution): return [c == '7' for c in completions]", [1, 0]),
        ("class compute_score:\n    def __call__(self, texts, **_): return [int(text) for text in texts]", [7, 80]),
    ],
)
def test_signatures(start, source, expected):
    assert start(source).scores(group(["7", "80"], level=3)) == expected


@pytest.mark.parametrize(
    "imports",
    [
        "from verl.utils.reward_score import gsm8k\nscore = gsm8k.compute_score",
        "from verl.utils.reward_score.gsm8k import compute_score as score",
        "import verl.utils.reward_score.gsm8k\nscore = verl.utils.reward_score.gsm8k.compute_score",
        "from verl import DataProto\nfrom verl.utils.reward_score import default_compute_score\n"
        "score = lambda text, answer: default_compute_score('openai/gsm8k', text, answer)",
    ],
)
def test_a_file_that_imports_verls_scorers(start, imports):
    source = f"{imports}\ndef compute_score(solution_str, ground_truth, **_): return score(solution_str, ground_truth)"
    assert start(source).scores(group(["#### 7", "#### 8"])) == [1, 0]


@pytest.mark.parametrize(
    "source",
    [
        "from slime.rollout.rm_hub.math_utils import grade_answer_verl\n"
        "async def compute_score(args, sample): return grade_answer_verl(sample.response, sample.label)",
        "from slime.rollout.rm_hub import math_utils as m\n"
        "def compute_score(args, sample): return m.grade_answer_sympy(m.extract_answer(sample.response), sample.label)",
        "from swift.plugin.orm import MathAccuracy\nclass compute_score(MathAccuracy): pass",
        "from swift.rewards.orm import Format as compute_score",
    ],
)
def test_a_file_that_imports_slimes_or_ms_swifts_graders(start, source):
    assert start(source).scores(group(["<think>.</think><answer>\\boxed{7}</answer>", "\\boxed{8}"])) == [1, 0]


def test_what_an_ms_swift_plugin_reads_in_a_run(check, reward_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (30, 20)).save("a.png")
    source = f"""
def compute_score(completions, images, finish_reason, prompt_id, request_id, **_):
    assert completions == ["<|box_start|>7<|box_end|>", "<|box_start|>7"]
    assert images == [[{{"path": {str(tmp_path / "a.png")!r}, "bytes": None}}]] * 2
    assert finish_reason == ["stop", "length"] and prompt_id == ["prompt_0"] * 2 and len(set(request_id)) == 2
    return [1, 1]
"""
    file = write_json_lines(tmp_path / "rows.jsonl", [{"problem": "<image>Where?", "images": ["a.png"], "answer": "7"}])
    job = check(file, {**reward_file(source), "reward.timeout_s": None})
    encoder, row = job.encoder, job.train_rows[0]
    encoder.tokenizer.add_tokens(["<|box_start|>", "<|box_end|>"], special_tokens=True)
    whole = encoder.tokenizer.encode("<|box_start|>7<|box_end|><|im_end|>", add_special_tokens=False)
    responses = tuple(Response.sampled(ids, [0.0] * len(ids), stop_tokens=whole[-1:]) for ids in (whole, whole[:2]))
    settings = run_settings(job.config, 1, job.columns, encoder.control_token_ids)
    worker = RewardWorker(None, job.config.reward, settings, encoder.tokenizer.backend_tokenizer)
    (scored,) = worker.decode_and_score(
        [tokenized_group(encoder, row, Group(encoder.encode(row, LocalRef), responses), 1)]
    )
    assert [(result.value, result.message) for (result,) in scored.results] == [(1, "")] * 2
    assert scored.texts == ["7", "7"]


def test_slimes_sample_says_whether_it_was_truncated(start):
    started, (whole, cut) = (
        start("def compute_score(args, sample): return sample.status == sample.Status.TRUNCATED"),
        group("ab"),
    )
    assert started.scores([whole, replace(cut, truncated=True)]) == [0, 1]


def test_a_users_keyword_may_come_first(start):
    source = "def compute_score(bonus, ground_truth, **_): return bonus + int(ground_truth)"
    assert start(source, **{f"{KEY}.reward_kwargs.bonus": 2}).scores(group("a")) == [9]


def test_verls_graders_work_in_threads(start):
    source = """
from verl.utils.reward_score import geo3k
def compute_score(solution_str, ground_truth, **_): return geo3k.acc_reward(solution_str, ground_truth)
"""
    assert start(source, **{"reward.max_concurrent": 2}).scores(group(["\\boxed{\\sqrt{49}}", "\\boxed{8}"])) == [1, 0]


def test_an_empty_completion_reads_as_an_empty_message(start):
    assert start("def compute_score(completions): return [c[0]['content'] == '' for c in completions]").scores(
        group(["", "a"])
    ) == [1, 0]


@pytest.fixture
def with_picture(tmp_path):
    Image.new("RGB", (30, 20)).save(tmp_path / "a.png")
    return with_problem(group(["7"]), images=[str(tmp_path / "a.png")], prefill="<think>\n")


def test_trl_inputs_are_lists_and_pictures(start, with_picture):
    source = """
def compute_score(prompts, completions, image, log_metric, log_extra, **_):
    assert prompts == [[{"role": "user", "content": "Question"}]]
    assert completions == [[{"role": "assistant", "content": "7"}]]
    log_extra("seen", ["yes"])
    log_metric("height", image[0].height)
    return [image[0].width]
"""
    (reward,) = start(source, **{"reward.trl_inputs": True}).rewards(with_picture)
    assert (reward.score, reward.details["height"]) == (30, 20)


@pytest.mark.parametrize(
    ("signature", "item"),
    [
        ("data_source, solution_str, ground_truth, extra_info", ""),
        ("args, sample", ""),
        ("reward_input", ""),
        ("args, samples", "[0]"),
        ("solution_strs", "[0]"),
    ],
)
def test_a_function_gets_the_chat_and_the_pictures_if_it_names_them(start, with_picture, signature, item):
    source = f"""
def compute_score({signature}, messages, images, prefill):
    assert (messages{item}, prefill{item}) == ([{{"role": "user", "content": "Question"}}], "<think>\\n")
    return {"[images[0][0].width]" if item else "images[0].width"}
"""
    assert start(source).scores(with_picture) == [30]


def test_other_functions_get_only_what_their_framework_passes(start, with_picture):
    source = "def compute_score(solution_str, **rest): return len(rest) + 10 * (solution_str == '7')"
    assert start(source).scores(with_picture) == [13]


@pytest.mark.parametrize("name", ["format", "plugin"])
def test_the_prefill_is_put_back(pool, reward_file, name):
    source = (
        "from swift.plugin import orms\n"
        "orms['plugin'] = lambda completions: [text.count('<think>') == 1 for text in completions]"
    )
    started = pool({"reward.functions": name, "reward.plugins": reward_file(source)[f"{KEY}.path"]})
    reply = "Two and five.\n</think>\n\n<answer>7</answer>"
    assert started.scores(with_problem(group([reply, f"<think>{reply}"]), prefill="<think>\n")) == [1, 0]


@pytest.mark.parametrize(
    "returned",
    [
        *("dict(enumerate([5, 6, 7, 8]))", "{5, 6, 7, 8}", "'5678'", "b'5678'", "numpy.array(5.0)", "{'a': 1}.keys()"),
        *("pandas.DataFrame([5] * len(completions))", "pandas.DataFrame(numpy.eye(len(completions)))"),
    ],
)
def test_a_batch_must_be_a_list_in_order(start, returned):
    source = f"import numpy, pandas\ndef compute_score(completions): return {returned}"
    with pytest.raises(RunFailure, match="Return a list with one score each"):
        start(source).scores(group("abcd"))
