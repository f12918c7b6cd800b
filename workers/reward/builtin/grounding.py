"""Rewards for boxes and GUI actions. Coordinates are read from text and compared as they are, without rescaling."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workers.reward.builtin.actions import Action, normalize_argument, read_actions, read_place
from workers.reward.builtin.extraction import final_answers
from workers.reward.builtin.sentences import OR, has

_NUMBER = r"(?<![\w.])(-?\d{1,9}(?:\.\d{1,20})?)"
_PAIR = rf"{_NUMBER} ?, ?{_NUMBER}"
_BOX = re.compile(rf"{_PAIR} ?(?:[)\]] ?,? ?[(\[]|,) ?{_PAIR}")
_SCREEN = 1000  # Coordinates from 0 to 1 are compared as thousandths.


def box_iou(solution_str: str, ground_truth: object, **_: object) -> float:
    """Scores the IoU of the first box in the response and the first box in the ground truth.

    A box is written as `[x1, y1, x2, y2]` or `(x1,y1),(x2,y2)`. A response that offers another in its place scores 0.
    """
    expected = _BOX.search(_plain(ground_truth))
    if expected is None:
        raise ValueError(f"The answer {ground_truth!r} has no box. Route box_iou to the rows that have one.")
    text = _plain(solution_str)
    given = _BOX.search(text)
    other = given and _BOX.search(text, given.end())
    if not given or (other and other.groups() != given.groups() and has(OR, text[given.end() : other.start()])):
        return 0.0
    return iou(list(map(float, given.groups())), list(map(float, expected.groups())))


def ui_action(
    solution_str: str, ground_truth: object, extra_info: dict[str, Any], radius: float = 20, **_: object
) -> dict[str, float]:
    """Scores 1 if the action's type matches, and so does each argument that the row gives.

    A point must lie in the target box, or within `radius` of the target point.
    """
    given, expected = read_actions(solution_str), _expected_actions(ground_truth, extra_info)
    has_type = [action.kind for action in given] == [action.kind for action in expected]
    is_right = has_type and all(_has_arguments(*pair, radius) for pair in zip(given, expected, strict=True))
    return {"score": float(is_right), "acc": float(is_right), "action_type": float(has_type)}


def iou(first: Sequence[float], second: Sequence[float]) -> float:
    """Returns the intersection over union of two `[x1, y1, x2, y2]` boxes."""

    def area(left: float, top: float, right: float, bottom: float) -> float:
        return max(right - left, 0) * max(bottom - top, 0)

    intersection = area(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))
    return intersection / (area(*first) + area(*second) - intersection) if intersection else 0.0


def center(place: tuple[float, ...]) -> tuple[float, float]:
    """Returns a box's center, or the point itself."""
    return (place[0] + place[-2]) / 2, (place[1] + place[-1]) / 2


def _plain(value: object) -> str:
    text = str(value.tolist() if hasattr(value, "tolist") else value)
    return " ".join(" or ".join(final_answers(text)).split())


def _expected_actions(answer: object, columns: dict[str, Any]) -> list[Action]:
    """Returns the row's actions. Columns supply the target and the text that the first one lacks."""
    actions = read_actions(answer)
    if not actions:
        raise ValueError(f"The answer {answer!r} names no action.")
    first = actions[0]
    column = columns.get("bbox") or columns.get("gt_bbox")
    place = read_place(column)
    # Treating an unreadable target as no target would reward a click anywhere.
    if not first.places and not place and (column or first.has_unread_place):
        raise ValueError(f"Cannot read the target box of {answer!r}. Write it as [x1, y1, x2, y2].")
    if place and max(place) > 0 and len(first.places) < 2 and len(place) > len(sum(first.places, ())):
        first = replace(first, places=(place,))
    argument = first.argument or normalize_argument(first.kind, str(columns.get("gt_input_text") or ""))
    return [replace(first, argument=argument), *actions[1:]]


def _has_arguments(given: Action, expected: Action, radius: float) -> bool:
    if expected.argument and given.argument != expected.argument:
        return False
    # A scroll may start anywhere, unless the row gives a box to scroll in.
    targets = [place for place in expected.places if len(place) == 4 or expected.kind not in ("scroll", "swipe")]
    if targets and len(given.places) != len(targets):
        return False
    return all(_hits(center(place), target, radius) for place, target in zip(given.places, targets, strict=False))


def _hits(point: tuple[float, float], target: tuple[float, ...], radius: float) -> bool:
    if len(target) == 4:
        return target[0] <= point[0] <= target[2] and target[1] <= point[1] <= target[3]
    return math.dist(point, target) * (_SCREEN if max(target) <= 1 else 1) <= radius
