import pytest

from tests.support.reading import group
from workers.reward.builtin.verl_scores import MODULES, by_data_source, default_compute_score


@pytest.mark.parametrize(
    ("source", "response", "answer", "score"),
    [
        ("openai/gsm8k", "#### 3\n#### 1,000", "1000", 1),
        ("openai/gsm8k", "#### 7", 7, 1),
        ("openai/gsm8k", "\\boxed{7}", "7", 0),
        ("openai/gsm8k", "#### 7.0", "7", 0),
        ("openai/gsm8k", "<think>#### 7</think>", "7", 0),
        ("lighteval/MATH", "\\boxed{\\dfrac12}", "0.5", 1),
        ("HuggingFaceH4/MATH-500", "\\boxed{x = 90^\\circ}", "90", 1),
        ("DigitalLearningGmbH/MATH-lighteval", "\\boxed{2/4}", "\\frac{1}{2}", 0),
        ("math_dapo", "Answer: $1,000$ dollars", "1000", 1),
        ("aime2024", "Answer: 8", "7", -1),
        ("aime25", "So \\boxed{7}", "7", 1),
        ("math", "7", "7", -1),
        ("numina_cn_k12", "\\boxed{\\sqrt{4}}", "2", 1),
        ("hiyouga/geometry3k", "<think>a</think>\\boxed{8}", "7", 0.1),
        ("searchR1_nq", "<answer>The Nile.</answer>", {"target": ["Amazon", "nile"]}, 1),
    ],
)
def test_the_source_picks_the_scorer(source, response, answer, score):
    result = by_data_source(source, response, answer)
    assert (result["score"], result["acc"]) == (pytest.approx(score), score == 1)


def test_the_group_scores_each_row_by_its_source(pool):
    started = pool({"reward": "data_source", "reward.timeout_s": None})
    groups = [group(["#### 7", "Answer: 7"], source=source) for source in ("openai/gsm8k", "aime24")]
    assert started.scores(*groups) == [1, 0, -1, 1]


def test_an_unknown_source_is_named():
    with pytest.raises(NotImplementedError, match=r"data_source 'mine'.*reward\.functions.*openai/gsm8k"):
        by_data_source("mine", "7", "7")


def test_results_have_verls_shapes():
    assert default_compute_score("math_dapo", "Answer: 7", "7") == {"score": 1, "acc": True, "pred": "7"}
    assert default_compute_score("hiyouga/geometry3k", "\\boxed{7}", "7") == 0.9
    assert MODULES["prime_math"]["compute_score"]("\\boxed{7}", "7") == (True, True, "7")
    assert MODULES["gsm8k"]["extract_solution"]("3, then 4 .", method="flexible") == "4"
    assert MODULES["gsm8k"]["compute_score"]("#### 8", "7", format_score=0.2) == 0.2
    box = MODULES["math"]["last_boxed_only_string"]("\\boxed{1} or \\boxed{\\frac{1}{2}}.")
    assert (box, MODULES["math"]["remove_boxed"](box)) == ("\\boxed{\\frac{1}{2}}", "\\frac{1}{2}")
    assert MODULES["math_verify"]["compute_score"]("The answer is $2/4$.", "0.5") == 1
