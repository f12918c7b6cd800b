import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from scripts.benchmarks.graders import read_cases
from workers.reward.builtin import BUILT_IN, load_built_in
from workers.reward.builtin.answers import describe_reference, example_answers
from workers.reward.builtin.choice import multiple_choice
from workers.reward.builtin.grounding import box_iou, ui_action
from workers.reward.builtin.maths import accuracy, correct

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/graders.md").read_text(encoding="utf-8")
CASES = list(read_cases())


def table(heading):
    """The rows of the first table under a heading of the page. A cell is its text, or its list of code spans."""
    lines = re.search(r"(?:^\|.*\n)+", PAGE.partition(f"# {heading}\n")[2], re.MULTILINE)[0].splitlines()[2:]
    assert lines
    return [[re.findall("`(.+?)`", cell) or cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def paid(reward, responses, answer):
    return [response for response in responses if reward(response, answer, extra_info={})["score"]]


@pytest.mark.parametrize("kind", dict.fromkeys(case.kind for case in CASES))
def test_labelled_answers(kind):
    def scores(case):
        marked = {correct(text, case.answer)["score"] for text in (case.in_box, case.in_block)}
        return marked | {multiple_choice(case.given, case.answer)["score"]}

    assert [case for case in CASES if case.kind == kind and scores(case) != {case.is_right}] == []


def test_labelled_whole_responses():
    """The file's responses are model-written and model-labelled, without sight of the graders."""
    cases = map(json.loads, Path(__file__).with_name("whole_responses.jsonl").read_bytes().splitlines())
    scored = [(load_built_in(case["reward"])(case["reply"], case["answer"], extra_info={}), case) for case in cases]
    assert [case for result, case in scored if result["score"] != case["expected"]] == []


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "7",
            ["3 and 4. So the answer is 7.", "**Answer:** 7 cubes", "3 + 4\n#### 7", "Die Antwort ist 7."],
            [
                "7",
                "There are 7.",
                "The answer is 7 or 8.",
                "The answer is 6. The answer is 7.",
                "Maybe the answer is 7",
            ],
        ),
        (
            "7",
            ["The answer is 6. Wait, I missed one. Final answer: 7", "It counts. " * 500 + "The answer is 7"],
            ["The answer is 7. Let me recount. There are 8.", "If the answer is 7, one is hidden", "Antwort: nicht 7"],
        ),
        ("7", [], ["<think>The answer is 7", "<answer>The answer is 7", "\\boxed{6}. The answer is 7", "Answer:"]),
        ("B", ["Answer: B. Kettle", "答案: B", "La réponse est B."], ["La respuesta es B o C", "The answer is not B"]),
    ],
)
def test_accuracy_reads_an_answer_that_the_last_sentence_announces(answer, right, wrong):
    assert paid(accuracy, right + wrong, answer) == right
    assert paid(correct, right + wrong, answer) == []


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (["A", "C"], ["AC", "C, A"], ["A", "ABC"]),
        ("['A', 'C']", ["A and C"], ["C"]),
        (np.array(["B"]), ["B"], ["A"]),
        ("ABD", ["A, B, D", "DBA"], ["AB"]),
        ("CT", ["ct"], ["C", "TC"]),
        (
            "C",
            ['{"answer": "C", "why": "not B"}', '{"a": "B", "final_answer": "C"}'],
            ['{"why": "C", "answer": "B"}'],
        ),
        ("B", ["A. cup\nB. kettle\nAnswer: B", "It has a spout. " * 2000 + "The answer is B."], ["A\nB"]),
    ],
)
def test_multiple_choice_needs_every_right_letter(answer, right, wrong):
    assert paid(multiple_choice, right + wrong, answer) == right


def test_accuracy_accepts_any_listed_letter():
    assert paid(correct, ["\\boxed{A}", "\\boxed{B}"], ["A", "C"]) == ["\\boxed{A}"]


def test_the_pages_table_of_rewards_lists_every_grader():
    listed = {name for names, _ in table("Built-in rewards") for name in names}
    assert listed == set(BUILT_IN) - {"judge", "remote"}


def test_the_pages_final_answers():
    for _, right, wrong in table("The final answer"):
        assert paid(correct, [*right, *wrong], "7") == list(right)


def test_the_pages_classes():
    for (answer,), kind, right, wrong in table("The class of the row's answer"):
        assert describe_reference(answer).lower().startswith(kind.lower())
        responses = [f"<answer>{text}</answer>" for text in right + wrong]
        assert paid(correct, responses, answer) == responses[: len(right)]


def test_the_pages_actions():
    for (answer,), right, wrong in table("GUI actions"):
        assert paid(ui_action, right + wrong, answer) == right


def test_the_pages_count_of_cases():
    assert table("Beside verl and ms-swift")[-1][:2] == ["All", str(len(CASES))]


@pytest.mark.parametrize(
    ("answer", "description"),
    [
        ("5 \\text{ cm}", "a quantity: 5 cm"),
        ("C,A", "option letters: A, C"),
        (7, "a number: 7"),
        ({"target": ["7", "many"]}, "any of a number: 7; text: many"),
        ([], "no answer"),
        ({"action": "click", "bbox": [8, 8, 40, 40]}, "an action: click(8, 8, 40, 40)"),
        ("word " * 100, "text: " + "word " * 15 + "wo..."),
    ],
)
def test_a_rows_answer_is_described(answer, description):
    assert describe_reference(answer) == description


def test_the_example_answers_are_right_and_wrong():
    for answer in {repr(case.answer): case.answer for case in CASES}.values():
        right, wrong = example_answers(answer)
        scores = [correct(f"\\boxed{{{text}}}", answer)["score"] for text in (right, wrong)]
        assert scores == [describe_reference(answer) != "no answer", 0], answer
    for box in ([0, 0, 10, 10], "(0,0),(10,10)", '{"bbox_2d": [0, 0, 10, 10], "label": "cat"}'):
        assert [box_iou(text, box) for text in example_answers(box)] == [1, 0]
    for action in ({"action": "click", "bbox": [8, 8, 40, 40]}, "type(text='a, b')", "scroll(down)", "wait()"):
        assert [ui_action(text, action, {})["score"] for text in example_answers(action)] == [1, 0]


def test_describing_an_answer_computes_nothing():
    code = """
import sys
from workers.reward.builtin.answers import describe_reference, example_answers
for answer in ("9^{9^{9^9}}", "5 cm", "(x+1)^{999999}", "It is $9^{9^{9^9}}$.", "1e999999999"):
    describe_reference(answer), example_answers(answer)
assert not {"sympy", "pint"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=120)


def test_algebra_is_graded_outside_the_main_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(correct("\\boxed{(y+2)^2}", "y^2+4y+4")["score"]))
    thread.start()
    thread.join()
    assert results == [1]


@pytest.mark.parametrize(
    "piece", ["\\boxed{", "<answer>", "A. ", "(", "$", "1,", "a(", '{"action":', "</think>", '{"answer": 1,']
)
def test_a_response_that_repeats_itself_to_a_great_length_scores_nothing(piece):
    text = piece * (200_000 // len(piece))
    for answer in ("7", "B", "red"):
        assert accuracy(text, answer)["score"] == multiple_choice(text, answer)["score"] == 0
    assert box_iou(text, [0, 0, 9, 9]) == ui_action(text, "click(5, 5)", {})["score"] == 0
