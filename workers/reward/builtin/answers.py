"""Grades final answers against a row's answer, and shows how that answer is read."""

import functools
import json
import math
import re
from collections.abc import Mapping

import numpy as np

from workers.reward.builtin import options
from workers.reward.builtin.actions import Action, is_known, read_actions
from workers.reward.builtin.extraction import final_answers
from workers.reward.builtin.grounding import center
from workers.reward.builtin.markup import plain
from workers.reward.builtin.quantities import plain_value
from workers.reward.builtin.references import Items, Number, Options, Reference, Text, YesOrNo, classify, is_right

_ANSWER_KEYS = ("target", "answer", "answers", "ground_truth", "text")
_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
_MAX_ALTERNATIVES, _MAX_SHOWN = 20, 80


def are_right(given: list[str], answer: object, is_choice: bool = False) -> bool:
    """Returns whether a response's final answers are all right, or together are the row's list.

    Raises TimeoutError if math-verify gives up.
    """
    if len(distinct := dict.fromkeys(given)) > _MAX_ALTERNATIVES or not distinct:
        return False
    texts = list(map(plain, distinct))
    return any(
        all(is_right(text, reference) for text in texts)
        or (len(texts) > 1 and isinstance(reference, Items | Options) and is_right(", ".join(texts), reference))
        for reference in read_references(answer, is_choice)
    )


def read_references(answer: object, is_choice: bool = False) -> list[Reference]:
    """Returns the answers that a row accepts, classified. With `is_choice`, a list of letters is one set of options."""
    texts = _accepted_texts(answer)
    references = [reference for text in texts if (reference := _classify(text, is_choice)).text]
    letters = [options.only_letters(reference.text) for reference in references]
    if len(letters) > 1 and all(len(letter) == 1 for letter in letters):
        return [Options(frozenset().union(*letters)), *([] if is_choice else references)]
    if isinstance(answer, list | tuple) and len(answer) > 1 and all(isinstance(item, int | float) for item in answer):
        return [*references, _Exactly(str(list(answer)))]
    return references


def describe_reference(answer: object) -> str:
    """Says how a row's answer is read, such as "a quantity: 5 cm" or "option letters: A, C"."""
    if actions := _actions(answer):
        return "an action: " + _shorten("; ".join(_call(action, action.places) for action in actions))
    descriptions = [f"{reference.kind}: {_shorten(reference.text)}" for reference in read_references(answer)]
    if len(descriptions) < 2:
        return descriptions[0] if descriptions else "no answer"
    return "any of " + "; ".join(descriptions[:4]) + "; ..." * (len(descriptions) > 4)


def example_answers(answer: object) -> tuple[str, str]:
    """Returns a right and a wrong final answer for a row's answer. The right one is empty if the row has no answer."""
    if actions := _actions(answer):
        right = "\n".join(_call(action, tuple(map(center, action.places))) for action in actions)
        return right, "go_back()" if actions[0].kind == "wait" else "wait()"
    references = read_references(answer)
    if not references:
        return "", "0"
    # A list of numbers may be a box, which only the whole list gives.
    first = references[-1] if isinstance(references[-1], _Exactly) else references[0]
    taken = {reference.text for reference in references}
    wrong = ["something else", "nothing"]
    if isinstance(first, Options):
        wrong[:0] = sorted(set("ABCDEFGHIJK") - first.letters)
    elif isinstance(first, YesOrNo):
        wrong[:0] = ["no" if first.is_yes else "yes"]
    elif isinstance(first, Number) and (value := plain_value(first.quantity.formula or "")) is not None:
        wrong[:0] = [str(2 * math.floor(abs(value)) + offset) for offset in (3, 5, 7)]
    # A user's reward may only look for the answer inside the reply.
    return first.text, next((text for text in wrong if not any(right in text for right in taken)), "?")


class _Exactly(Text):
    """A list of numbers as a whole, which is accepted beside each of its numbers."""

    kind = "the whole list"

    def matches(self, given: str) -> bool:
        return given.replace(" ", "") == self.text.replace(" ", "")


@functools.lru_cache(maxsize=4096)
def _classify(text: str, is_choice: bool) -> Reference:
    return classify(plain(", ".join(dict.fromkeys(final_answers(text)))), is_choice)


def _accepted_texts(answer: object) -> list[str]:
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, str):
        # A CSV file, or a column of mixed types, holds a list or verl's mapping as text.
        listed = re.fullmatch(rf"""(?:\{{["']target["']: ?)?\[((?:\s*+{_QUOTED},?)*+)\s*\]\}}?""", answer.strip())
        return [_unquote(item) for item in re.findall(_QUOTED, listed[1])] if listed else [answer]
    if isinstance(answer, Mapping):
        return next((_accepted_texts(answer[key]) for key in _ANSWER_KEYS if key in answer), [str(answer)])
    if isinstance(answer, list | tuple):
        texts = ([str(item)] if isinstance(item, list) else _accepted_texts(item) for item in answer)
        return list(dict.fromkeys(text for some in texts for text in some))
    if answer is None or (isinstance(answer, float) and math.isnan(answer)):
        return []
    # A float32 column gives 123.4 as 123.4000015258789.
    if (
        isinstance(answer, float)
        and len(str(answer)) > 15
        and abs(answer) < 1e7
        and float(np.float32(answer)) == answer
    ):
        return [str(np.float32(answer))]
    return [str(answer)]


def _unquote(item: str) -> str:
    try:
        # Only \u is decoded as JSON would, since `\frac` and `\times` in a file are LaTeX.
        return json.loads(item) if "\\u" in item else item[1:-1].replace("\\\\", "\\")
    except ValueError:
        return item[1:-1]


def _actions(answer: object) -> list[Action]:
    """Returns the GUI actions of an answer that is written as a call or a mapping, and none for any other."""
    is_structured = re.search(r"""\w\(|action\w*["']?:|^\w+ \[""", str(answer)[-2000:], re.IGNORECASE)
    actions = read_actions(answer) if is_structured else []
    return actions if all(map(is_known, actions)) else []


def _call(action: Action, places: tuple[tuple[float, ...], ...]) -> str:
    arguments = [", ".join(f"{number:g}" for number in place) for place in places]
    arguments += [json.dumps(action.argument, ensure_ascii=False)] * bool(action.argument)
    return f"{action.kind}({', '.join(arguments)})"


def _shorten(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _MAX_SHOWN else line[: _MAX_SHOWN - 3] + "..."
