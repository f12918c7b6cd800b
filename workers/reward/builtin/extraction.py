"""Finds the final answer in a response or in a row's solution. Everything here takes time linear in the text."""

import re
from typing import NamedTuple

from workers.reward.builtin.markup import plain
from workers.reward.builtin.sentences import closing_answer, is_denied, offers_alternative

BOX = "\\boxed{"
_BOX_OPENING = re.compile(r"\\boxed\s?\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # An escaped brace is skipped.
_THINK_TAG = re.compile(r"<(/?)think(?:ing)?>")
_MATH_DELIMITER = re.compile(r"\$|\\[][()]|\\q?quad|\\text\{|[}*]")
# A number or an option letter that is offered just after a box, or just before it.
_VALUE = r"(?:-?\.?\d[\d./]{0,20}|\(?[A-H]\b)"
_OFFERED_AFTER = re.compile(
    rf"^[ ,.(]*(?i:or|或者?)(?: (?:maybe|perhaps|possibly))? ?({_VALUE})(?!\S*[\\%])|\banswer(?: is|:) ({_VALUE})\.?$"
)
_OFFERED_BEFORE = re.compile(rf"(?<!\S)({_VALUE}),? ?(?:or|或者?) ?$")
_CONTEXT = 200  # So many characters beside a box are read for such an offer.


class Marked(NamedTuple):
    """A box or an `<answer>` block: its content, and where it starts and ends with its markup."""

    content: str
    start: int
    end: int


def without_thinking(text: str) -> str:
    """Returns the text outside the think blocks. A text whose last think block is not closed has none."""
    parts = _THINK_TAG.split(text)
    pieces, closes = parts[::2], [bool(slash) for slash in parts[1::2]]
    if closes and not closes[-1]:
        return ""
    # A chat template may supply the opening tag, so whatever precedes a closing tag is thinking too.
    sides = zip(pieces, [True, *closes], [*closes, False], strict=True)
    return "\n".join(piece for piece, after_close, before_close in sides if after_close and not before_close)


def last_box(text: str) -> str | None:
    """Returns the content of the last `\\boxed{...}`, or None if there is none or it is not closed."""
    boxes = _boxes(text)
    return boxes[-1].content if boxes else None


def last_answer_block(text: str) -> str | None:
    """Returns the content of the last `<answer>` block, or None if there is none or it is not closed."""
    blocks = _answer_blocks(text)
    return blocks[-1].content if blocks else None


def marked_answers(text: str, needs_box: bool = False) -> list[str]:
    """Returns the content of the last box or `<answer>` block outside the thinking, and any alternatives beside it.

    With `needs_box`, a text without a box has no answer.
    """
    text = without_thinking(text).replace("<|begin_of_box|>", BOX).replace("<|end_of_box|>", "}")  # GLM's box.
    boxes, blocks = _boxes(text), _answer_blocks(text)
    if needs_box and not boxes:
        return []
    if not blocks:
        return _last_with_alternatives(text, boxes)
    answers = [
        answer
        for content in _last_with_alternatives(text, blocks)
        for answer in _last_with_alternatives(content, _boxes(content)) or [content]
    ]
    # A box before the block is a step of the reasoning, unless it is the box that was asked for.
    if boxes and (boxes[-1].start >= blocks[-1].end or (needs_box and boxes[-1].end <= blocks[-1].start)):
        answers += _last_with_alternatives(text, boxes)
    return answers


def announced_answers(text: str) -> list[str]:
    """Returns `marked_answers`, or in a text without any mark what follows a closing "The answer is"."""
    visible = without_thinking(text)
    if re.search(r"\\boxed|<answer>|<\|begin_of_box", visible):
        return marked_answers(text)
    return [stated] if (stated := closing_answer(plain(visible))) else []


def final_answers(text: str) -> list[str]:
    """Returns `marked_answers`, or without any the whole text outside the thinking."""
    return marked_answers(text) or [without_thinking(text)]


def final_answer(text: str) -> str:
    """Returns the last of `final_answers`, stripped."""
    return final_answers(text)[-1].strip()


def _boxes(text: str) -> list[Marked]:
    """Returns the innermost boxes, or none if the last one is not closed."""
    openings, boxes = list(_BOX_OPENING.finditer(text)), []
    for opening, following in zip(openings, [*openings[1:], None], strict=False):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end(), following.start() if following else len(text)):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                boxes.append(Marked(text[opening.end() : brace.start()], opening.start(), brace.end()))
                break
    return boxes if boxes and boxes[-1].start == openings[-1].start() else []


def _answer_blocks(text: str) -> list[Marked]:
    """Returns the `<answer>` blocks, or none if the last one is not closed."""
    matches = re.finditer(r"<answer>((?:(?!</?answer>).)*+)</answer>", text, re.DOTALL)
    blocks = [Marked(match[1], *match.span()) for match in matches]
    return blocks if blocks and blocks[-1].start == text.rfind("<answer>") else []


def _last_with_alternatives(text: str, marks: list[Marked]) -> list[str]:
    """Returns the content of the last mark that is not denied, after those that are offered in its place."""

    def prose(start: int, end: int) -> str:
        return " ".join(_MATH_DELIMITER.sub(" ", text[max(start, 0) : end]).split())

    def is_offered(mark: Marked) -> bool:
        before = prose(mark.start - _CONTEXT, mark.start) + " "
        return not is_denied(before + prose(mark.end, mark.end + _CONTEXT), len(before), len(before))

    if not marks:
        return []
    # An empty mark before the last one repeats the prompt's instruction.
    marks = [mark for mark in marks if (mark.content.strip() or mark is marks[-1]) and is_offered(mark)]
    if not marks:
        return [""]
    first = len(marks) - 1
    while first and offers_alternative(prose(marks[first - 1].end, marks[first].start)):
        first -= 1
    before = _OFFERED_BEFORE.search(prose(marks[first].start - _CONTEXT, marks[first].start))
    after = _OFFERED_AFTER.search(prose(marks[-1].end, marks[-1].end + _CONTEXT))
    offered = [match[match.lastindex or 0] for match in (before, after) if match]
    if re.search(r"\\(?:d?frac|sqrt|pi)|/", marks[-1].content):  # A decimal beside a formula is its rounded value.
        offered = [value for value in offered if not re.search(r"\.\d", value)]
    return offered + [mark.content for mark in marks[first:]]
