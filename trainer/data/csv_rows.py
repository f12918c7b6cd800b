"""Cuts a CSV or TSV file into records. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import TextIO

from trainer.data.formats import ANSWER_COLUMNS, PROMPT_COLUMNS
from trainer.data.shards import MAX_ROW_BYTES

_SEPARATORS = ",\t;|"
_MAX_TITLE_LINES = 20
_TITLE_FIX = "remove any lines above the column names"


def csv_rows(file: TextIO, usual_separator: str) -> Iterator[tuple[int, dict[str, str] | str]]:
    """Yields each row's first line number, and its record or else what is wrong with it.

    The header, after any title, names the columns and shows the separator. Raises ValueError if the file as a whole
    is ambiguous.
    """
    lines = _cells_by_line(file, usual_separator)
    header_line, names = next(lines, (0, []))
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise ValueError(f"line {header_line} names two columns {repeated!r:.50}; rename one, or {_TITLE_FIX}")
    for line, cells in lines:
        if cells == names:  # Files that were joined with `cat` repeat the header.
            continue
        if len(cells) != len(names):
            problem = f"has {len(cells)} cells, but line {header_line} names {len(names)} columns"
            yield line, f'{problem}; put "quotes" round a cell that has a separator or a line break, and {_TITLE_FIX}'
        # pandas leaves the first column, its index, without a name.
        elif unnamed := next((index for index in range(1, len(names)) if cells[index] and not names[index]), None):
            problem = f"has a value in column {unnamed + 1}, which line {header_line} does not name"
            yield line, f"{problem}; name the column, or {_TITLE_FIX}"
        else:
            yield line, {name: cell for name, cell in zip(names, cells, strict=True) if name}


def _count_title_lines(lines: list[str]) -> int:
    """Counts the lines before one that names a usual prompt column and a usual answer column. Without one, it is 0."""
    for number, line in enumerate(lines):
        names = {name.strip('"\n ').lower() for name in re.split(f"[{_SEPARATORS}]", line)}
        if not names.isdisjoint(PROMPT_COLUMNS):
            return 0 if names.isdisjoint(ANSWER_COLUMNS) else number
    return 0


def _cells_by_line(file: TextIO, usual_separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row that is not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    opening = list(itertools.islice(file, _MAX_TITLE_LINES))
    title_lines = _count_title_lines(opening)
    rest = itertools.chain(opening[title_lines:], file)
    skipped, first = next(((number, line) for number, line in enumerate(rest, title_lines) if line.strip()), (0, ""))
    if "\0" in first:
        raise UnicodeError("it is not UTF-8 text")
    if declared := re.fullmatch(r'"?sep=(.)"?\n', first):  # This line tells Excel the separator.
        separator, first = declared[1], "\n"
    else:
        separator = max(usual_separator + _SEPARATORS, key=re.sub('"[^"]*"', "", first).count)
    lines = (line.removeprefix("\ufeff") for line in itertools.chain([first], rest))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                # The indentation of a cell with several lines is part of its text.
                yield line, [cell if "\n" in cell else cell.strip(" ") for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f'line {line} has a cell that cannot be read ({error}); put "quotes" round a whole cell, and double each '
            "quote inside it"
        ) from None
