"""A graded reward, so that even a random model's responses differ and give a gradient."""


def compute_score(solution_str: str, ground_truth: str, **_: object) -> dict[str, float]:
    letters = sum(character.isascii() and character.isalpha() for character in solution_str)
    correct = float(solution_str.lower().startswith(ground_truth[0]))
    return {"score": correct + 0.1 * letters / max(len(solution_str), 1), "acc": correct}
