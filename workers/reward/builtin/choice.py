"""The reward for multiple-choice questions."""

from workers.reward.builtin.answers import are_right
from workers.reward.builtin.extraction import final_answers


def multiple_choice(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    """Scores 1 if the response names exactly the correct options, and 0 otherwise. Naming extra options is wrong."""
    score = float(are_right(final_answers(solution_str), ground_truth, is_choice=True))
    return {"score": score, "acc": score}
