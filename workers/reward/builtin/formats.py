"""Rewards that check only a response's format."""

from workers.reward.builtin.extraction import BOX, last_box, without_thinking

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def boxed(solution_str: str, **_: object) -> float:
    """Scores 1 if the last box outside the thinking is closed and not blank."""
    return float(bool((last_box(without_thinking(solution_str)) or "").strip()))


def think_answer(solution_str: str, **_: object) -> float:
    """Scores 1 if the text is exactly a think block, optional white space and an answer block."""
    if any(solution_str.count(tag) != 1 for tag in _TAGS):
        return 0.0
    thinking, _separator, rest = solution_str.partition("</think>")
    return float(thinking.startswith("<think>") and rest.lstrip().startswith("<answer>") and rest.endswith("</answer>"))


def thinks_then_boxes(text: str) -> bool:
    """Returns whether the text starts with its only `<think>`, and has a box after `</think>`."""
    return text.rfind("<think>") == 0 and "}" in text.partition("</think>")[2].partition(BOX)[2]
