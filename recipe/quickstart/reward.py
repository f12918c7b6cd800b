"""The quickstart's reward."""

import re


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    """Scores 1 if the response's first word is the answer, and otherwise 0."""
    first_word = re.search(r"\w+", solution_str)
    return float(first_word is not None and first_word[0] == ground_truth)
