"""Rewards for boxes and points. Coordinates are read from text and compared as they are, without rescaling."""

import re
from collections.abc import Sequence
from typing import Any

from workers.reward.builtin.extraction import final_answer

_NUMBER = r"(?<![\w.])(-?\d{1,9}(?:\.\d{1,20})?)"
_PAIR = rf"{_NUMBER} ?, ?{_NUMBER}"
_BOX = re.compile(rf"{_PAIR} ?(?:[)\]] ?,? ?[(\[]|,) ?{_PAIR}")
_POINT = re.compile(rf"""(?:\bx['"]? ?[=:] ?)?{_NUMBER} ?, ?(?:['"]?y['"]? ?[=:] ?)?{_NUMBER}""")
_BOX_FIELD = re.compile(r"""box\w*['"]? ?[:=] ?(?! |None|null|\[\])""")
_NAMED_ACTION = re.compile(r"""\baction(?:_type)?['"]? ?[:=] ?['"]?(\w+)""", re.IGNORECASE)


def box_iou(solution_str: str, ground_truth: object, **_: object) -> float:
    """Scores the IoU of the first box in the response and the first box in the ground truth.

    A box is written as `[x1, y1, x2, y2]` or `(x1,y1),(x2,y2)`.
    """
    given, expected = _numbers(_BOX, solution_str), _numbers(_BOX, ground_truth)
    if expected is None:
        raise ValueError(f"The answer {ground_truth!r} has no box. Route box_iou to the rows that have one.")
    return iou(given, expected) if given else 0.0


def ui_action(solution_str: str, ground_truth: object, extra_info: dict[str, Any], **_: object) -> dict[str, float]:
    """Scores 1 if the action's type matches and, where the row has a target box, the point lies in it."""
    column = extra_info.get("bbox") or extra_info.get("gt_bbox")
    box = _numbers(_BOX, ground_truth) or _numbers(_BOX, column)
    # Treating an unreadable target as no target would reward a click anywhere.
    if box is None and (column or _numbers(_POINT, ground_truth) or _BOX_FIELD.search(str(ground_truth))):
        raise ValueError(f"Cannot read the target box of {ground_truth!r}. Write it as [x1, y1, x2, y2].")
    point, expected = _numbers(_POINT, solution_str), _action(ground_truth)
    if not expected:
        raise ValueError(f"The answer {ground_truth!r} names no action.")
    matches = _action(solution_str) == expected
    hits = box is None or (point is not None and box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3])
    return {"score": float(matches and hits), "acc": float(matches and hits), "action_type": float(matches)}


def iou(first: Sequence[float], second: Sequence[float]) -> float:
    """Returns the intersection over union of two `[x1, y1, x2, y2]` boxes."""

    def area(left: float, top: float, right: float, bottom: float) -> float:
        return max(right - left, 0) * max(bottom - top, 0)

    intersection = area(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))
    return intersection / (area(*first) + area(*second) - intersection) if intersection else 0.0


def _plain(value: object) -> str:
    return " ".join(final_answer(str(value)).split())


def _numbers(pattern: re.Pattern[str], value: object) -> list[float] | None:
    match = pattern.search(_plain(value))
    return list(map(float, match.groups())) if match else None


def _action(value: object) -> str | None:
    """Returns the action's type from `{"action": "click", ...}`, or else the first word, as in `click(10, 20)`."""
    match = _NAMED_ACTION.search(_plain(value)) or re.search(r"([A-Za-z_]+)", _plain(value))
    return match[1].lower() if match else None
