"""Reads times, dates, ranges and ratios, which have digits and operators but are not arithmetic."""

import calendar
import re
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from workers.reward.builtin import units
from workers.reward.builtin.quantities import as_latex
from workers.reward.builtin.sentences import is_denied

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(calendar.month_name[1:])}|sept|{'|'.join(_MONTHS)})\b\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_NUMBER = r"\d{1,30}(?:\.\d{1,30})?"


class Reading(NamedTuple):
    """What a notation says. Two readings agree if they share a value and no qualifier differs."""

    values: frozenset[object]  # Each value that it may mean.
    qualifier: str = ""  # "a" or "p" after a time, or a range's unit.

    def agrees_with(self, other: "Reading") -> bool:
        """Returns whether the two may mean the same."""
        differ = self.qualifier and other.qualifier and self.qualifier != other.qualifier
        return bool(self.values & other.values) and not differ


def _time(match: re.Match[str]) -> Reading:
    hour, minute, second = [*map(int, re.findall(r"\d+", match[0])), 0, 0][:3]
    half = (match["half"] or "").lower()
    hours = {hour, hour % 12 + 12 * (half == "p")} if half else {hour}
    return Reading(frozenset((hour, minute, second) for hour in hours), half)


def _date(match: re.Match[str]) -> Reading:
    numbers = [int(digits) for digits in re.findall(r"\d+", match[0])]
    if name := re.search("|".join(_MONTHS), match[0].lower()):
        year = next((number for number in numbers if number > 31), None)
        day = next((number for number in numbers if number <= 31), None)
        return Reading(frozenset({(year, _MONTHS.index(name[0]) + 1, day)}))
    if numbers[0] > 31:
        return Reading(frozenset({(*numbers, None)[:3]}))
    first, second, year = numbers
    # 01/02/2020 may be either of two days, so it equals only the same numbers in the same order.
    is_clear = max(first, second) > 12 or first == second
    return Reading(frozenset({(year, *sorted((first, second))) if is_clear else (first, second, year)}))


def _range(match: re.Match[str]) -> Reading:
    ends = tuple(map(Fraction, re.findall(rf"(?:^-)?{_NUMBER}", match[0])))
    return Reading(frozenset({ends}), (units.read_unit(match.string, match.end())[0] or "").lower().rstrip("s"))


def _ratio(match: re.Match[str]) -> Reading:
    terms = list(map(Fraction, re.findall(_NUMBER, match[0])))
    return Reading(frozenset({tuple(term / (max(terms) or 1) for term in terms)}))


class Notation(NamedTuple):
    """A way to write something other than a number with digits."""

    name: str
    pattern: str  # What a row's answer must look like.
    read: Callable[[re.Match[str]], Reading]
    other_spellings: str = "(?!)"  # What a response may also write.

    def whole(self, text: str) -> Reading | None:
        """Returns the reading if the text is nothing but this notation, with a unit if it is a range."""
        text = self._prepare(text)
        match = re.match(self.pattern, text, re.IGNORECASE)
        if not match:
            return None
        unit, end = units.read_unit(text, match.end()) if self.read is _range else ("", match.end())
        return self.read(match) if unit is not None and end == len(text) else None

    def stated(self, text: str) -> list[Reading]:
        """Returns the readings in a statement that it does not deny."""
        text = self._prepare(text)
        pattern = rf"(?<![A-Za-z\d.:/-])(?:{self.pattern}|{self.other_spellings})(?![:/.-]?\d)"
        matches = re.finditer(pattern, text, re.IGNORECASE)
        return [self.read(match) for match in matches if not is_denied(text, *match.span())]

    def _prepare(self, text: str) -> str:
        return as_latex(text) if self.read is _range else text


NOTATIONS = (
    Notation(
        "a time",
        r"(?:[01]?\d|2[0-4])(?:(?::[0-5]\d){1,2}|(?:\.[0-5]\d)?(?= ?[ap]\.?m\b)| o'clock|点(?:\d\d?分?)?)"
        r"(?: ?(?P<half>[ap])\.?m\b\.?)?",
        _time,
    ),
    Notation(
        "a date",
        rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d"
        rf"|\d{{4}} ?年 ?\d\d? ?月(?: ?\d\d? ?[日号])?"
        rf"|{_DAY}[- ](?:of )?{_MONTH}(?:,?[- ]\d{{4}})?|{_MONTH},? (?:\d{{4}}|{_DAY}(?:,? ?\d{{4}})?)",
        _date,
    ),
    Notation(
        "a range",
        rf"(?:between {_NUMBER} and |-?\$?{_NUMBER}%? ?(?:--?|~|\\sim|to|到|至) ?\$?){_NUMBER}",
        _range,
    ),
    Notation(
        "a ratio",
        rf"{_NUMBER}(?: ?: ?{_NUMBER})+",
        _ratio,
        rf"{_NUMBER} ?(?:/|to|比) ?{_NUMBER}|\\frac\{{{_NUMBER}\}}\{{{_NUMBER}\}}",
    ),
)
