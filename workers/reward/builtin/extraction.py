"""Finds the final answer in a response. Everything here takes time linear in the text."""

import re

BOX = "\\boxed{"
_BOX_OPENING = re.compile(r"\\boxed\s?\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # An escaped brace is skipped.


def last_box(text: str) -> str | None:
    """Returns the content of the last `\\boxed{...}`, or None if there is none or it is not closed."""
    openings = list(_BOX_OPENING.finditer(text))
    if not openings:
        return None
    start, depth = openings[-1].end(), 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()]
    return None


def last_answer_block(text: str) -> str | None:
    """Returns the content of the last `<answer>` block, or None if there is none or it is not closed."""
    _, opened, rest = text.rpartition("<answer>")
    content, closed, _ = rest.partition("</answer>")
    return content if opened and closed else None


def final_answer(text: str) -> str:
    """Returns the content of the last box, else of the last `<answer>` block, else the text after any `</think>`."""
    marked = last_box(text)
    marked = last_answer_block(text) if marked is None else marked
    return (text.rpartition("</think>")[2] if marked is None else marked).strip()
