"""Formats numbers, config values and untrusted text for a page or a terminal."""

import json
import math
from typing import Any

# ASCII control characters become their Unicode symbols. Other control characters, surrogates (which cannot be encoded)
# and bidirectional overrides (which would reverse the text after them) become the replacement character.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"} | dict.fromkeys(
    (*range(0x7F, 0xA0), *range(0xD800, 0xE000), 0x202D, 0x202E), 0xFFFD
)


def visible(text: str) -> str:
    """Replaces the characters that would be invisible or would garble the output."""
    return text.translate(_VISIBLE)


def value_text(value: Any) -> str:
    """Formats a config value on one line. A string with unusual white space is quoted, so that the space shows."""
    is_plain = isinstance(value, str) and value and value == " ".join(value.split())
    return value if is_plain else json.dumps(value, ensure_ascii=False, default=str)


def number(value: float, sign: str = "") -> str:
    """Formats a number with decimals that suit its size, or as "n/a". With `sign="+"`, it always has a sign."""
    if not math.isfinite(value):
        return "n/a"
    if value and not 1e-3 <= abs(value) < 1e7:
        return f"{value:{sign}.1e}"
    return f"{value:{sign},.{3 if abs(value) < 10 else 1 if abs(value) < 1000 else 0}f}"


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 step" or "2 steps"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
