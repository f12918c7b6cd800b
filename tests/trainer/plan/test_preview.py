"""What the plan shows of one prompt, and of the rewards' scores for a right and a wrong reply."""

import re

import pytest

from tests.support.reading import checked_job, prompts_of, write_json_lines
from tests.support.runs import MODEL
from tests.support.samples import noise, record, video, write_records
from tests.support.templates import CUSTOM, THINKING
from trainer.plan.reply_forms import plausible_forms

REWARD = "reward.custom_reward_function.path"
slow = pytest.mark.slow


@pytest.fixture
def job(one_step, tmp_path):
    """The settings of a job on some text rows."""

    def settings(rows, changes):
        file = write_json_lines(tmp_path / "rows.jsonl", rows)
        base = {**one_step, "device": "cpu", "reward.timeout_s": None, REWARD: None}
        return {**base, "data.train_files": file, "data.train_batch_size": 1, **changes}

    return settings


@pytest.fixture
def own_reward(tmp_path):
    """The settings for a verl reward that returns an expression, and records each response that it is given."""

    def settings(expression):
        (tmp_path / "mine.py").write_text(
            "import re\n"
            "def compute_score(data_source, solution_str, ground_truth, extra_info):\n"
            f"    with open({str(tmp_path / 'calls')!r}, 'a') as file: print(repr(solution_str), file=file)\n"
            f"    return {expression}\n"
        )
        return {REWARD: tmp_path / "mine.py"}

    return settings


def test_the_prompt_is_the_one_that_the_model_gets(plan, job, tmp_path):
    rows = [record("No picture."), record("<image>Find \x1b[2Jx\u202e.", [noise(150, 70)], answer="5 cm")]
    settings = job([], {CUSTOM: THINKING, "data.train_files": write_records(tmp_path / "rows.parquet", rows)})
    prompt = prompts_of(checked_job(settings))[1]
    assert prompt.images[0].grid == (1, 64 // 16, 160 // 16) and prompt.image_mask.sum() == 10
    assert plan(settings).section("Prompt").splitlines() == [
        f"  {tmp_path}/rows.parquet, row 1, {len(prompt)} tokens:",
        "  | <|im_start|>user",
        r"  | <|vision_start|><|image_pad|><|vision_end|>Find \x1b[2Jx\u202e.<|im_end|>",
        "  | <|im_start|>assistant",
        "  | <think>",
        "  | ",
        r"  Every reply starts with '<think>\n', which is part of the prompt and is not trained on.",
        "  Image 1: 150 x 70, resized to 160 x 64, 10 tokens.",
        "  Answer: '5 cm', which the built-in graders read as a quantity: 5 cm",
    ]


@slow
def test_tiles_and_videos_have_the_sizes_that_the_model_gets(plan, job, checkpoint, tmp_path):
    file = write_records(tmp_path / "image.parquet", [record("<image>Why?", [noise(150, 70)])])
    settings = job([], {"data.train_files": file, f"{MODEL}.path": checkpoint("tiny_smolvlm")})
    (prompt,) = prompts_of(checked_job(settings))
    tokens = len(prompt) - len("user: Why?\nAssistant:") - 2
    assert f"150 x 70, resized to {len(prompt.images)} tiles of 64 x 64, {tokens} tokens." in plan(settings).out

    file = write_records(tmp_path / "video.parquet", [record("<video>Why?") | {"videos": [video(4, 2.0)]}])
    (prompt,) = prompts_of(checked_job(settings := job([], {"data.train_files": file})))
    _, height, width = prompt.images[0].grid
    expected = f"4 frames of 100 x 70, resized to {16 * width} x {16 * height}, {prompt.image_mask.sum()} tokens."
    assert expected in plan(settings).out


@slow
def test_a_long_prompt_and_answer_are_shown_by_their_ends(plan, job):
    rows = [record("First" + "word\n" * 700 + "Last", answer="so " * 500)]
    result = plan(job(rows, {"data.max_prompt_length": 4000}))
    shown = result.section("Prompt")
    assert "| Firstword" in shown and "| Last<|im_end|>" in shown and len(shown.splitlines()) < 45
    assert len(shown) < 1500 and len(result.section("Rewards")) < 1000


@pytest.mark.parametrize(
    ("prompt", "prefill", "right"),
    [
        ("Why?", "", "<think>Let me see.</think>\n\\boxed{7}"),
        ("Use <answer> tags.", "<think>\n", "Let me see.\n</think>\n\n<answer>7</answer>"),
        ("Use <answer> tags and \\boxed{}.", "<think>\n\n</think>\n\n", "<answer>\\boxed{7}</answer>"),
        ("Use <answer> tags.", "<answer>", "7</answer>"),
        ("End with #### and the number.", "<think></think>", "#### 7"),
        ("End with Answer: X.", "Answer:", " 7"),
    ],
)
def test_the_first_reply_is_what_the_prompt_asks_for_and_continues_the_prefill(prompt, prefill, right):
    replies = plausible_forms(prompt)[0].replies("7", prefill)
    assert replies[0] == right and "7" not in re.findall(r"\d+", replies[1])


def test_a_thinking_template_earns_both_of_ms_swifts_rewards(plan, job):
    rows = [record("Why?", answer=answer) for answer in ("7", "B")]
    result = plan(job(rows, {CUSTOM: THINKING, "reward.functions": "[accuracy,format]"}))
    assert result.status == 0 and "On rows such as" not in result.out
    _, right, _, *scores = result.section("Rewards").splitlines()
    assert right == r"    Right: 'Let me see.\n</think>\n\n<answer>7</answer>'"
    assert scores == ["    accuracy: 1 and 0; 1 and 0", "    format: 1 and 1; 1 and 1"]


@pytest.mark.parametrize(
    ("expression", "answer", "right", "calls"),
    [
        ("float(solution_str.split('#### ')[1] == ground_truth)", "7", "#### 7'", 10),
        pytest.param("float(ground_truth in solution_str)", "7", r"\boxed{7}'", 4, marks=slow),
        pytest.param("float(solution_str == ground_truth)", "$7$", "'$7$'", 18, marks=slow),
    ],
)
def test_forms_are_tried_until_one_earns_the_reward(plan, job, own_reward, tmp_path, expression, answer, right, calls):
    result = plan(job([record("Why?", answer=answer)] * 2, own_reward(expression)))
    assert f"{right}\n" in result.section("Rewards") and "compute_score: 1 and 0; 1 and 0" in result.out
    assert len((tmp_path / "calls").read_text().splitlines()) == calls and "On rows such as" not in result.out


@pytest.mark.parametrize(
    ("reward", "changes", "warning"),
    [
        (
            "0.9 * ('{7}' in solution_str) + 0.1 * solution_str.startswith('<think>')",
            {CUSTOM: THINKING},
            r"compute_score pays more for a reply that repeats '<think>\n'",
        ),
        pytest.param("1.0", {}, "a right reply scores no more than a wrong one", marks=slow),
        pytest.param(
            "{'score': float('7' in solution_str), 'format': 0}",
            {},
            "no right reply earned the reward compute_score's format",
            marks=slow,
        ),
        pytest.param(
            None,
            {"reward.functions": "[accuracy,format]", "data.response_prefix": "Sure."},
            "no right reply earned the reward format, in any form that was tried. Every reply starts with 'Sure.'",
            marks=slow,
        ),
    ],
    ids=["repeats", "ties", "format detail", "format"],
)
def test_a_reward_that_would_not_teach_the_task_draws_a_warning(plan, job, own_reward, reward, changes, warning):
    result = plan(job([record("Why?")], {**(own_reward(reward) if reward else {}), **changes}))
    assert result.status == 0 and warning in result.section("Warnings") and result.out.count("On rows such as") == 1


@slow
def test_each_data_source_gets_the_form_that_its_reward_reads(plan, job, own_reward):
    rows = [record("Why?", source=source) for source in ("#### ", "Answer: ")]
    shown = plan(job(rows, own_reward("float(solution_str.endswith(data_source + ground_truth))"))).section("Rewards")
    assert "#### 7'" in shown and "Answer: 7'" in shown and shown.count("compute_score: 1 and 0\n") == 2
