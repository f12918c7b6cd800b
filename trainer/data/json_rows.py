"""Cuts a JSON array or a JSON Lines file into rows, each kept as its own text.

Arrow's JSON reader would give each column one type, turning 3 into 3.0 and "2020-01-01" into a date,
and failing on answers that are numbers in some rows and text in others.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import TextIO

from trainer.data.cells import MAX_DEPTH

_SEPARATOR = re.compile(r"\s*([,\]]?)\s*")


def json_rows(file: TextIO) -> Iterator[tuple[int | None, str]]:
    """Yields each row's line number (None in a JSON array) and its text.

    JSON Lines are not parsed here, so that a malformed line fails only its own row.
    """
    # Files that were joined with `cat` have a byte-order mark on later lines too.
    lines = ((number, text) for number, line in enumerate(file, 1) if (text := line.strip("\ufeff \t\n")))
    for number, text in lines:
        if "\0" in text[:2]:
            raise UnicodeError("it is not UTF-8 text")
        if text.startswith("["):
            yield from ((None, item) for item in _array_items("\n" * (number - 1) + text + "\n" + file.read()))
        else:
            yield from itertools.chain([(number, text)], lines)


def _array_items(text: str) -> Iterator[str]:
    """Yields the text of each item of a JSON array.

    Items are parsed one at a time, because all of them as Python objects would take ten times the file's size.
    """

    def after_separator(position: int) -> tuple[str, int]:
        separator = _SEPARATOR.match(text, position)
        assert separator is not None
        return separator[1], separator.end()

    decoder = json.JSONDecoder()
    separator, position = after_separator(text.index("[") + 1)
    while separator != "]":
        if text.startswith("]", position):
            raise json.JSONDecodeError("A comma follows the last row", text, position)
        try:
            _, end = decoder.raw_decode(text, position)
        except RecursionError:
            problem = f"A row is nested over the limit of {MAX_DEPTH} levels"
            raise json.JSONDecodeError(problem, text, position) from None
        yield text[position:end]
        separator, position = after_separator(end)
        if not separator:
            raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
    if position < len(text):
        raise json.JSONDecodeError("Extra data", text, position)
