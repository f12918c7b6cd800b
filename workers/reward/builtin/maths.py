"""Mathematical answers, compared by math-verify."""

import math_verify
from math_verify.errors import TimeoutException

from workers.reward.builtin.extraction import final_answer, last_answer_block, last_box
from workers.reward.builtin.formats import thinks_then_boxes

MAX_ANSWER_CHARACTERS = 2000
# LaTeX only. The library's other reader, for plain expressions, goes through Python's `eval`.
_READERS = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
_UNICODE = str.maketrans({"°": "^\\circ", "π": "\\pi ", "\N{MINUS SIGN}": "-", "\N{MULTIPLICATION SIGN}": "\\times "})


def correct(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    """1 if the last box, or without one the last `<answer>` block, equals the answer."""
    given = last_box(solution_str) if "\\boxed" in solution_str else last_answer_block(solution_str)
    score = float(are_equal(given, ground_truth))
    return {"score": score, "acc": score}


def geo3k(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    is_right, is_in_form = are_equal(last_box(solution_str), ground_truth), thinks_then_boxes(solution_str)
    return {"score": 0.9 * is_right + 0.1 * is_in_form, "acc": float(is_right), "in_format": float(is_in_form)}


def are_equal(given: str | None, answer: object) -> bool:
    expected = "" if answer is None else final_answer(str(answer))
    if not given or not expected or len(given) > MAX_ANSWER_CHARACTERS:
        return False
    if given.split() == expected.split():
        return True
    try:
        return math_verify.verify(_parse(expected), _parse(given), raise_on_error=True)
    except TimeoutException:
        raise TimeoutError(f"math-verify gave up on {given!r:.200}") from None
    except Exception:  # SymPy raises many kinds on nonsense, which is simply a wrong answer.
        return False


def _parse(latex: str) -> list[object]:
    boxed = "\\boxed{" + latex.translate(_UNICODE).strip().strip("$") + "}"
    return math_verify.parse(
        boxed, _READERS, fallback_mode="no_fallback", extraction_mode="first_match", raise_on_error=True
    )
