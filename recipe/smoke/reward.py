"""The smoke test's reward. It is graded, so that even a random model's responses differ and give a gradient."""


def compute_score(solution_str: str, ground_truth: str, **_: object) -> dict[str, float]:
    """Scores 1 if the response starts with the colour's first letter, plus 0.1 times its fraction of letters."""
    letters = sum(character.isascii() and character.isalpha() for character in solution_str)
    correct = float(solution_str.lower().startswith(ground_truth[0]))
    return {"score": correct + 0.1 * letters / max(len(solution_str), 1), "acc": correct}
