"""The reward for multiple-choice questions."""

import re

from workers.reward.builtin.extraction import final_answer

_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|[{}$*]")
_LEAD_IN = re.compile(r"\b(?:answers?|options?|choices?)\b(?: (?:is|are)\b)?:? ?(?=\(?[A-Za-z]\b)", re.IGNORECASE)
_LETTER = r"\(?\b[A-Za-z]\b\)?"
_ONLY_LETTERS = re.compile(rf"{_LETTER}(?:(?:,? (?:and|or) |[,;/] ?| ){_LETTER})*\.?")
# Matches a letter in brackets, or one that opens the text or a list item and is followed by its option.
_LABELLED = re.compile(r"(?<!\w)\(([A-Za-z])\)|(?:^|[,;] | or | and )([A-Z])[.:)](?= |$)")


def multiple_choice(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    """Scores 1 if the response names exactly the correct options, and 0 otherwise. Naming extra options is wrong."""
    expected = _options(str(ground_truth))
    score = float(bool(expected) and _options(solution_str) == expected)
    return {"score": score, "acc": score}


def _options(text: str) -> set[str]:
    """Returns the option letters in the final answer, or its whole text if it has none."""
    plain = " ".join(_MARKUP.sub("", final_answer(text)).split())
    tail = _LEAD_IN.split(plain)[-1].strip()
    if _ONLY_LETTERS.fullmatch(tail):
        return set(re.findall(r"\b[A-Z]\b", tail.upper()))
    labelled = {(bracketed or marked).upper() for bracketed, marked in _LABELLED.findall(tail)}
    return labelled or {tail.rstrip(".").upper()} - {""}
