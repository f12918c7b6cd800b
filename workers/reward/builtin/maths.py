"""Rewards for an answer that the response marks, as with a box or an `<answer>` block."""

from workers.reward.builtin.answers import are_right
from workers.reward.builtin.extraction import announced_answers, final_answers, marked_answers
from workers.reward.builtin.formats import thinks_then_boxes


def correct(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    """Scores 1 if the last box or `<answer>` block outside the thinking is right."""
    score = float(are_right(marked_answers(solution_str), ground_truth))
    return {"score": score, "acc": score}


def accuracy(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    """Scores as `correct` does, but a response without a box or a block may end in "The answer is ..." instead."""
    score = float(are_right(announced_answers(solution_str), ground_truth))
    return {"score": score, "acc": score}


def geo3k(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    """Scores 0.9 for a correct boxed answer, plus 0.1 for a think block that is followed by a box."""
    is_right = are_right(marked_answers(solution_str, needs_box=True), ground_truth)
    is_in_form = thinks_then_boxes(solution_str)
    return {"score": 0.9 * is_right + 0.1 * is_in_form, "acc": float(is_right), "in_format": float(is_in_form)}


def are_equal(given: str | None, answer: object) -> bool:
    """Returns whether a text's final answer, marked or not, is right. Raises TimeoutError if math-verify gives up."""
    return given is not None and are_right(final_answers(given), answer)
