"""1 if the response's first word is the count, in digits."""

import re


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    first_word = re.search(r"\w+", solution_str)
    return float(first_word is not None and first_word[0] == ground_truth)
