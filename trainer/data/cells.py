"""Interprets the cells of a record: missing values, and lists or dictionaries that are stored as text."""

import ast
import contextlib
import json
import re
from typing import Any

from trainer.data.errors import BadRow

MAX_DEPTH = 100
TOO_DEEP = f"it is nested over the limit of {MAX_DEPTH} levels; flatten it, or store the deep part in a file"
_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]++|\\.)*+{quote}" for quote in "'\"")
# NumPy prints an array's items without commas, and pandas writes that into a CSV cell.
_NUMPY_STRINGS = re.compile(rf"\[(?:(?:{_QUOTED})\s+)+(?:{_QUOTED})\]")
# A decimal comma that cannot mark thousands, or a negative number as accountants write it.
_FORMATTED_NUMBER = re.compile(
    r"-?(?![1-9]\d{0,2},\d{3}\b)(?:\d+|\d{1,3}(?:\.\d{3})+),\d+(?: ?%)?|\(\d+(?:,\d{3})*\.\d+\)|\d[\d.,]*-"
)


def is_blank(cell: Any) -> bool:
    """Returns whether a cell is null, blank text, an empty list or NaN, which pandas writes for a missing value."""
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or cell == [] or (isinstance(cell, float) and cell != cell)


def parse_nested(cell: Any) -> Any:
    """Parses text that spells a list or a dictionary, as JSON or as a Python literal. Any other cell is unchanged."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{")):
        return cell
    if _NUMPY_STRINGS.fullmatch(text):
        text = f"[{', '.join(re.findall(_QUOTED, text))}]"  # Python would join the items into one.
    parsed = None
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            parsed = ast.literal_eval(text.replace("}\n {", "}, {"))
    check_depth(parsed)
    return parsed if isinstance(parsed, list | dict) else cell


def formatted_number_warnings(answer: Any) -> list[str]:
    """Returns a warning for a number in a spreadsheet's local format. It is not converted, as `1,2` may be a list."""
    if not isinstance(answer, str) or not _FORMATTED_NUMBER.fullmatch(answer):
        return []
    return [
        "An answer seems to have a decimal comma or an accountant's minus, but 12,5 is graded as a list and (3.25) as "
        "positive. Write numbers as 12.5 and -3.25, and lists as 12, 5."
    ]


def check_depth(value: Any) -> None:
    """Raises BadRow if lists and dictionaries are nested so deep that copying or pickling them could fail."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, (dict, list, tuple))]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise BadRow(TOO_DEEP)
