"""Reads what a reward function returned, or raised, into `RewardResult` objects."""

import reprlib
import traceback
from collections.abc import Mapping, Set
from typing import Any

from workers.reward.messages import RewardResult
from workers.user_code import describe_error

# Sums, squares and gradients of scores up to this size stay finite in float32.
MAX_SCORE = 1e15
_TRACEBACK_FRAMES = 12


def read_error(error: BaseException) -> RewardResult:
    """Returns the failure for an exception. Its message is the innermost frames, and one line for the error."""
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-_TRACEBACK_FRAMES))
    kind = "timeout" if isinstance(error, TimeoutError) else "exception"
    return RewardResult(failure=kind, message=f"Traceback (most recent call last):\n{frames}{describe_error(error)}")


def read_batch(returned: Any, count: int, score_keys: tuple[str, ...]) -> list[RewardResult]:
    """Reads a list with one result for each of `count` responses. Anything else fails them all."""
    try:
        # Iterating over these gives no scores in order, but a dict's keys or a DataFrame's column names.
        has_other_items = isinstance(returned, Mapping | Set | str | bytes) or hasattr(returned, "columns")
        is_list = not has_other_items and len(returned) == count
    except TypeError:
        is_list = False
    if not is_list:
        message = f"It returned {shown(returned)} for {count} responses. Return a list with one score each, in order."
        return [RewardResult(failure="invalid", message=message)] * count
    return [read_result(item, score_keys) for item in returned]


def read_result(returned: Any, score_keys: tuple[str, ...]) -> RewardResult:
    """Reads one response's result: a number, None, or a dict with either under one of `score_keys`."""
    if isinstance(returned, RewardResult):
        return returned
    entries = returned if isinstance(returned, Mapping) else {score_keys[0]: returned}
    key = next((key for key in score_keys if key in entries), score_keys[0])
    if key in entries and entries[key] is None:
        return RewardResult()
    numbers = numbers_in(entries)
    if key not in numbers:
        message = (
            f"It returned {shown(returned)}. Return a finite number of size up to {MAX_SCORE:g}, None, "
            f"or a dict with one under {key!r}."
        )
        return RewardResult(failure="invalid", message=message)
    return RewardResult(numbers.pop(key), numbers, is_plain_number=not isinstance(returned, Mapping))


def numbers_in(entries: Mapping[Any, Any]) -> dict[str, float]:
    """Returns the entries that are Python, NumPy or torch scalars of size up to `MAX_SCORE`. Numeric text is not."""
    return {str(name): number for name, value in entries.items() if (number := _as_number(value)) is not None}


def _as_number(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if abs(number) <= MAX_SCORE else None


def shown(value: Any) -> str:
    """Returns a value's `repr`, cut to one short line."""
    try:
        return " ".join(reprlib.repr(value).split())[:200]
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge integer"
