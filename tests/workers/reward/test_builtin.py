import sys

import pytest

from tests.support.reading import group
from workers.reward.builtin import choice, formats, grounding, maths


@pytest.mark.parametrize(
    ("given", "answer", "right"),
    [
        ("0.5", "\\frac{1}{2}", True),
        ("1,000", 1000, True),
        ("3", 3.0, True),
        ("2\\pi", "\\boxed{2 \\pi}", True),
        ("2π", "2 \\pi", True),
        ("\\{1, 2\\}", "\\{2,1\\}", True),
        ("(1, 2)", "(2, 1)", False),
        ("1, 2", "1", False),
        ("7 \\text{ or } 8", "7", False),
        ("北京", "北京", True),
        ("50\\%", "50", True),
        ("51\\%", "50\\%", False),
        ("7 3/4", "7.75", True),
        ("3√2", "\\sqrt{18}", True),
        ("0.00001", 0.00001, True),
        ("\\pi r^2", "\\pi r^2 h", False),
        ("h \\pi r^2", "\\pi r^2 h", True),
        ("on", "no", False),
        ("on the left", "left", True),
        ("on the top left", "left", False),
        ("\\text{No}", "no", True),
        ("\\angle ACB", "\\angle ABC", False),
        ("2020-02-01", "2020-01-02", False),
        ("The answer is 3.", "So the result is $3$.", True),
        ("", "", False),
        ("\\frac{", "1", False),
    ],
)
def test_equivalence(given, answer, right):
    assert maths.correct(f"So \\boxed{{{given}}}.", answer)["score"] == right


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("<think>a</think> \\boxed{7}", 1),
        (" <think>a</think> \\boxed{7}", 0.9),
        ("<think>\\boxed{7}</think> \\boxed{8}", 0.1),
        ("<think>\\boxed{7}</think>", 0),
        ("<think>\n<think>a</think> \\boxed{7}", 0.9),
        ("<think>a<think>b</think> \\boxed{8}", 0),
        ("<think>a</think> \\boxed{7} <think>", 0),
        ("<think>a</think> <answer>7</answer>", 0),
        ("<think>a</think> \\boxed{7} <answer>6</answer>", 0.1),
        ("\\boxed{7} \\boxed{7", 0),
        ("7", 0),
    ],
)
def test_geo3k(response, score):
    assert maths.geo3k(response, "7")["score"] == pytest.approx(score)


def test_a_response_is_never_compiled_as_code(tmp_path):
    compiled, watching = [], [True]
    sys.addaudithook(lambda event, details: compiled.append(details[0]) if watching and event == "compile" else None)
    for text in (
        f"open('{tmp_path}/marker', 'w')",
        "marker.__class__",
        "\\text{marker()}",
        "1 + marker(2)",
        "x = marker",
    ):
        assert maths.correct(f"\\boxed{{{text}}}", "1")["score"] == 0
    watching.clear()
    assert not [source for source in compiled if "marker" in str(source)]
    assert not (tmp_path / "marker").exists()


def test_formats():
    assert [formats.boxed(text) for text in ("a \\boxed{\\frac{1}{2}}", "\\boxed{ }", "\\boxed{1", "1")] == [1, 0, 0, 0]
    good = "<think>a\nb</think>\n<answer>c</answer>"
    bad = [f" {good}", f"{good} more", good.replace("\n<a", " so <a"), good * 2, "<answer>c</answer>"]
    bad += [f"<think>\n{good}", good.replace("b<", "<think><")]
    assert [formats.think_answer(text) for text in (good, *bad)] == [1] + [0] * len(bad)
    assert formats.boxed("<think>\\boxed{1}</think>") == 0


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        ("B", "B", True),
        ("A triangle fits, so the answer is (b).", "B", True),
        ("<think>A or C?</think><answer>B. Paris</answer>", "B", True),
        ("\\boxed{\\text{B}}", "(B) Paris", True),
        ("\\boxed{C and A}", "A, C", True),
        ("B. Both options", "B", True),
        ("C. f(x)=2", "C", True),
        ("B", "B. vitamin C.", True),
        ("none of the options", "None of the options", True),
        ("A. one, B. two", "B", False),
        ("Yes.", "yes", True),
        ("A, B, C, D", "B", False),
        ("(A) or (B)", "B", False),
        ("A triangle", "A", False),
        ("", "", False),
    ],
)
def test_multiple_choice(response, answer, right):
    assert choice.multiple_choice(response, answer)["score"] == right


@pytest.mark.parametrize(
    ("response", "overlap"),
    [
        ('<think>[1, 1, 2, 2]</think>{"bbox_2d": [0, 0, 10, 10]}', 1),
        ("<answer>(5,0),(15,10)</answer>", 1 / 3),
        ("[0.0, 0, 10, 2.5]", 0.25),
        ("[10, 10, 0, 0]", 0),
        ("no box", 0),
        ("<think>[0, 0, 10, 10]", 0),
        ("<think>\\boxed{[0, 0, 10, 10]}</think><answer>[0, 0, 10, 5]</answer>", 0.5),
        ("[0, 0, 10, 10] or [5, 5, 20, 20]", 0),
        ("[[0, 0, 10, 10], [5, 5, 20, 20]]", 1),
    ],
)
def test_box_iou(response, overlap):
    assert grounding.box_iou(response, [0, 0, 10, 10]) == pytest.approx(overlap)


@pytest.mark.parametrize(
    ("response", "answer", "columns", "right"),
    [
        ("click(15, 25)", {"action": "click", "bbox": [10, 20, 30, 40]}, {}, True),
        ("<answer>[{'action': 'Click', 'point': [30, 40]}]</answer>", "click [10, 20, 30, 40]", {}, True),
        ('{"action": "click", "x": 15, "y": 25}', "click", {"gt_bbox": [10, 20, 30, 40]}, True),
        ("click(31, 25)", "click [10, 20, 30, 40]", {}, False),
        ("type(15, 25)", "click [10, 20, 30, 40]", {}, False),
        ("click", "click [10, 20, 30, 40]", {}, False),
        ("scroll down", '{"action": "scroll"}', {}, True),
    ],
)
def test_ui_action(response, answer, columns, right):
    assert grounding.ui_action(response, answer, columns)["score"] == right


@pytest.mark.parametrize(
    ("answer", "columns"),
    [
        ("click(box='left')", {}),
        ("click [10, 20, 30]", {}),
        ({"action": "click", "x": 1, "y": 2, "width": 9}, {}),
        ("click", {"bbox": "10 10 20 20"}),
        ({"action": "click", "bbox": {"x1": 1}}, {}),
    ],
)
def test_a_target_that_cannot_be_read_rewards_no_click(answer, columns):
    with pytest.raises(ValueError, match="Cannot read the target box"):
        grounding.ui_action("click(900, 900)", answer, columns)


@pytest.mark.slow
def test_bertscore_with_the_real_model(pool):
    responses = ["\\boxed{The heart is enlarged.}", "The heart size is increased.", "Buy cheap tickets now!", " "]
    same, near, unrelated, blank = pool({"reward.functions": "bertscore"}).scores(
        group(responses, "The heart is enlarged.")
    )
    assert same == pytest.approx(1, abs=1e-4)
    assert same > near > 0.5 > 0.3 > unrelated
    assert blank == 0
