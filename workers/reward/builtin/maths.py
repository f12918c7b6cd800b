"""Rewards for mathematical answers, which math-verify compares."""

import re
from dataclasses import replace

import math_verify
from latex2sympy2_extended.antlr_parser import PSParser
from math_verify.errors import TimeoutException

from workers.reward.builtin.extraction import final_answer, last_answer_block, last_box
from workers.reward.builtin.formats import thinks_then_boxes

MAX_ANSWER_CHARACTERS = 2000
# Only LaTeX is read. The library's other reader, for plain expressions, goes through Python's `eval`.
_READER = math_verify.LatexExtractionConfig(boxed_match_priority=0)
# The library takes a last letter such as the h of `\pi r^2 h` for a unit.
_READER_KEEPING_LETTERS = replace(_READER, normalization_config=replace(_READER.normalization_config, units=False))
_UNICODE = str.maketrans({"°": "^\\circ", "π": "\\pi ", "\N{MINUS SIGN}": "-", "\N{MULTIPLICATION SIGN}": "\\times "})
# The library's grammar would misread these plain spellings: a root sign, a mixed number, and Python's exponents.
_REWRITES = (
    (r"√\s*(?:\(([^()]*)\)|([\d.]+|\w))", r"\\sqrt{\1\2}"),
    (r"(?<![\d.])(\d+) +(\d+)/(\d+)", r"(\1+\\frac{\2}{\3})"),
    (r"^([\d.]+)[eE]([-+]?)0*(\d+)$", r"\1 \\times 10^{\2\3}"),
)
# Words, names of angles and dates are compared as text, since the library would multiply or subtract their parts.
_TEXT = re.compile(r"(?:\\angle|\\triangle)?[^\W\d_]{2,}|\d{4}-\d\d-\d\d")

# Hydra pins ANTLR 4.9.3. The library's parser for that version lacks this method, so no percentage would parse.
if not hasattr(PSParser.AtomContext, "FUNC_GAMMA"):
    PSParser.AtomContext.FUNC_GAMMA = lambda self: None


def correct(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    """Scores 1 if the last box, or without one the last `<answer>` block, equals the ground truth."""
    given = last_box(solution_str) if "\\boxed" in solution_str else last_answer_block(solution_str)
    score = float(are_equal(given, ground_truth))
    return {"score": score, "acc": score}


def geo3k(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    """Scores 0.9 for a correct boxed answer, plus 0.1 for a think block that is followed by a box."""
    is_right, is_in_form = are_equal(last_box(solution_str), ground_truth), thinks_then_boxes(solution_str)
    return {"score": 0.9 * is_right + 0.1 * is_in_form, "acc": float(is_right), "in_format": float(is_in_form)}


def are_equal(given: str | None, answer: object) -> bool:
    """Returns whether `given` equals the answer, as text or mathematically.

    Raises TimeoutError if math-verify gives up.
    """
    expected = "" if answer is None else final_answer(str(answer))
    if not given or not expected or len(given) > MAX_ANSWER_CHARACTERS:
        return False
    if given.split() == expected.split():
        return True
    if _TEXT.fullmatch(_strip_markup(expected)):
        return _strip_markup(given).casefold() == _strip_markup(expected).casefold()
    has_variables = re.search(r"[A-Za-z]", re.sub(r"\\text\s*\{[^}]*\}|\\[A-Za-z]+", "", _formula(expected)))
    try:
        gold, target = (
            _parse(text, _READER_KEEPING_LETTERS if has_variables else _READER) for text in (expected, given)
        )
        return math_verify.verify(gold, target, raise_on_error=True)
    except TimeoutException:
        raise TimeoutError(f"math-verify gave up on {given!r:.200}") from None
    except Exception:  # SymPy raises many kinds on nonsense, which is simply a wrong answer.
        return False


def _strip_markup(text: str) -> str:
    return re.sub(r"\\(?:text|mathrm|textbf)\b|[\s{}$]", "", text).rstrip(".")


def _formula(text: str) -> str:
    """Extracts the formula from a sentence, and rewrites its plain spellings as LaTeX.

    The formula is the sentence's only `$...$`, or else what follows "answer is".
    """
    formulas = re.findall(r"(?<!\\)\$+(.+?)(?<!\\)\$", text)
    text = formulas[0] if len(formulas) == 1 else re.split(r"(?i)answer(?: is:?|:)", text)[-1]
    text = text.translate(_UNICODE).strip().rstrip(".")
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _parse(text: str, reader: object) -> list[object]:
    return math_verify.parse(
        "\\boxed{" + _formula(text) + "}",
        [reader],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        raise_on_error=True,
    )
