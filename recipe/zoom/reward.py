"""The zoom recipe's reward."""

import re


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    """Scores 1 if the model's last turn is the number and nothing else, and otherwise 0."""
    last_turn = re.split(r"\bAssistant:", solution_str)[-1]
    return float(last_turn.strip() == ground_truth)
