"""The classes of a row's answer. Each has its own way to compare a response's final answer with it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from workers.reward.builtin import options, quantities, texts, units
from workers.reward.builtin.notations import NOTATIONS, Notation, Reading
from workers.reward.builtin.quantities import FUNCTIONS, Quantity
from workers.reward.builtin.sentences import COPULA, HEDGE, OR, after_lead_in, conclusion, count_words, has, statement

MAX_ANSWER_CHARACTERS = 2000
_MAX_ITEMS, _MAX_DEPTH, _MAX_ITEM_WORDS = 50, 3, 3
_SEPARATOR = r" ?(?:[,;\n] ?(?:(?:and|or) )?|\b(?:and|or)\b|或者?|和|\\cup(?= ?[(\[])) ?"
_BRACKETS = re.compile(
    r"(?:\([a-z], ?[a-z]\) ?= ?|[A-Za-z] ?(?:= ?|\\in ?)?)?(\\?\{|[(\[])(.*?)(\\?\}|[)\]])", re.DOTALL
)
_UNIT = re.compile(r"(?<=[\w})])(?: (?:square |cubic )?(?:units|[cmk]m|meters)(?:\^\S+)?|°)$")
_RELATION = r"[<>]|\\(?:[lg]eq?|leqslant|geqslant|pm)\b"


class Reference(Protocol):
    """A row's answer, classified."""

    @property
    def text(self) -> str:
        """The answer without markup, which is itself a right final answer."""

    @property
    def kind(self) -> str:
        """The class's name, as the plan prints it."""

    def matches(self, given: str) -> bool:
        """Returns whether a final answer, without markup, is right."""


@dataclass(frozen=True)
class Number:
    """A number or a formula without variables, with or without a unit."""

    text: str
    quantity: Quantity

    @property
    def kind(self) -> str:
        return "a quantity" if self.quantity.unit else "a number"

    def matches(self, given: str) -> bool:
        stated = statement(given)
        found = quantities.stated_quantities(stated)
        if formula := quantities.whole_formula(stated):
            found = [formula]
        if len(found) == 2 and not has(HEDGE, stated) and quantities.is_rounding(stated, *found):
            return any(quantity.equals(self.quantity) for quantity in found)
        return bool(found) and all(quantity.equals(self.quantity) for quantity in found)


@dataclass(frozen=True)
class Expression:
    """An expression with variables, an equation, an inequality, a union of intervals or a matrix."""

    text: str
    kind = "an expression"

    def matches(self, given: str) -> bool:
        from workers.reward.builtin import algebra  # Loading takes seconds, and most answers do without.

        stated = given.replace("\n", " ") if "\\begin" in given else conclusion(statement(given))
        *subjects, formula = re.split(COPULA, stated)
        if len(subjects) > 1 or (subjects and has(rf"{OR}|\bnot\b|n't|[不没]", subjects[0])):
            return False
        formula, expected = (quantities.as_latex(_UNIT.sub("", text).strip(": ")) for text in (formula, self.text))
        # math-verify reads only the last equation of a text that it cannot parse, which would hide a hedge.
        parts = [formula] if has(_RELATION, expected) else re.split(rf"{OR}|;", formula)
        return all(part.strip() == expected or algebra.are_equivalent(part, expected) for part in parts)


@dataclass(frozen=True)
class Options:
    """The letters of the right options, and for a single one perhaps its words."""

    letters: frozenset[str]
    words: Reference | None = None

    @property
    def text(self) -> str:
        return ", ".join(sorted(self.letters))

    @property
    def kind(self) -> str:
        return "option letters" if len(self.letters) > 1 else "an option letter"

    def matches(self, given: str) -> bool:
        if chosen := options.chosen_letters(given):
            return chosen == self.letters
        return self.words is not None and not has(HEDGE, given) and is_right(given, self.words)


@dataclass(frozen=True)
class Items:
    """A tuple or an interval, whose order and brackets count, or a set or a bare list, whose order does not."""

    text: str
    items: tuple[Reference, ...]
    brackets: str

    @property
    def kind(self) -> str:
        return "a list in order" if self._is_ordered else "a list in any order"

    @property
    def _is_ordered(self) -> bool:
        return self.brackets not in ("", "{}")

    def matches(self, given: str) -> bool:
        stated = re.split(COPULA + ":? ?", conclusion(statement(given)), maxsplit=1)[-1]
        if len(self.items) == 2 and self._is_ordered and has(_RELATION, stated):
            return Expression(self.text).matches(stated)
        if "\\pm" in stated:
            return Expression(self.text).matches(stated)
        parts, brackets = _split(stated)
        # Roots are often joined by "or". Between words, it hedges.
        hedges = has(OR, stated) and not has(OR, self.text) and (self._is_ordered or not has(r"\d", self.text))
        if hedges or len(parts) != len(self.items):
            return False
        if self._is_ordered:
            allowed = {self.brackets, *[""] * (self.brackets in ("()", "[]")), *["()", "[]"] * (len(parts) > 2)}
            return brackets in allowed and all(map(is_right, parts, self.items))
        if brackets == "()":
            return not self.brackets and all(map(is_right, parts, self.items))
        for item in self.items:
            if (part := next((part for part in parts if is_right(part, item)), None)) is None:
                return False
            parts.remove(part)
        return True


@dataclass(frozen=True)
class Written:
    """A time, a date, a range or a ratio."""

    text: str
    notation: Notation
    reading: Reading

    @property
    def kind(self) -> str:
        return self.notation.name

    def matches(self, given: str) -> bool:
        stated = conclusion(statement(given))
        found = self.notation.stated(stated)
        # One reading beside an "or" has an alternative in another notation, as in "3:15 or 4".
        hedges = len(found) == 1 and has(OR, stated)
        return bool(found) and not hedges and all(map(self.reading.agrees_with, found))


@dataclass(frozen=True)
class YesOrNo:
    """Yes or no, true or false."""

    text: str
    is_yes: bool
    kind = "yes or no"

    def matches(self, given: str) -> bool:
        return texts.stated_yes_or_no(statement(given)) == {self.is_yes}


@dataclass(frozen=True)
class Text:
    """Words, a name or a code."""

    text: str
    kind = "text"

    def matches(self, given: str) -> bool:
        return any(texts.is_same_text(stated, self.text) for stated in (statement(given), given.replace("\n", "; ")))


def is_right(given: str, reference: Reference) -> bool:
    """Returns whether a final answer, without markup, is right. Raises TimeoutError if math-verify gives up."""
    if given == reference.text:
        return bool(given)
    # Letters are read in time linear in the text, so a long explanation may surround them.
    return (isinstance(reference, Options) or 0 < len(given) <= MAX_ANSWER_CHARACTERS) and reference.matches(given)


def classify(text: str, is_choice: bool = False, depth: int = 0) -> Reference:
    """Returns the class of an answer without markup. With `is_choice`, `AC` and `x` are option letters too."""
    if stated := after_lead_in(text):
        text = stated if options.labelled_option(stated) else statement(text)
    if len(text) > MAX_ANSWER_CHARACTERS or depth > _MAX_DEPTH:
        return Text(text)
    readers: tuple[Callable[[str], Reference | None], ...] = (
        lambda text: _options(text, is_choice, depth),
        _yes_or_no,
        _written,
        _number,
        lambda text: _items(text, depth),
        _expression,
        _sentence,
    )
    return next(filter(None, (read(text) for read in readers)), Text(text))


def _options(text: str, is_choice: bool, depth: int) -> Options | None:
    letters = options.only_letters(text)
    if len(letters) > 1 and max(letters) > "J":  # As in N/A.
        return None
    if letters and (is_choice or (not depth and re.fullmatch(r"[^a-z]*|\(?[a-d]\)?|.*\b(?:and|[oO]ption)\b.*", text))):
        return Options(letters)
    if is_choice and text.isupper() and list(text) == sorted(text) and (letters := options.joined_letters(text)):
        return Options(letters)
    if not depth and (option := options.labelled_option(text)):
        return Options(frozenset(option[0]), classify(option[1], depth=1))
    if is_choice and re.match(r"\(?[A-J][.)]", text) and len(letters := options.chosen_letters(text)) > 1:
        return Options(letters)
    return None


def _yes_or_no(text: str) -> YesOrNo | None:
    is_yes = texts.opening_yes_or_no(text)
    return None if is_yes is None else YesOrNo(text, is_yes)


def _written(text: str) -> Written | None:
    return next((Written(text, notation, reading) for notation in NOTATIONS if (reading := notation.whole(text))), None)


def _number(text: str) -> Reference | None:
    if re.fullmatch(r"(?i)none|(?:1\d|20)\d0s|(?:19|20)\d\d/\d\d(?:\d\d)?|0\d/\d+|[\d()+]+(?:[- ]\d+){2,}", text):
        return Text(text)  # A decade, a season, a day of a month or a phone number.
    if re.fullmatch(r"[(\[][^()]*,[^()]*[)\]]", text):  # The comma of `(100,200)` marks no thousands.
        return None
    quantity = quantities.whole_quantity(text)
    return Number(text, quantity) if quantity else None


def _items(text: str, depth: int) -> Items | None:
    parts, brackets = _split(text)
    if not (1 < len(parts) <= _MAX_ITEMS or (len(parts) == 1 and brackets == "{}")) or not all(parts):
        return None
    if has(COPULA, text) or max(map(count_words, parts)) > _MAX_ITEM_WORDS:
        return None
    return Items(text, tuple(classify(part, depth=depth + 1) for part in parts), brackets)


def _expression(text: str) -> Expression | None:
    formula = re.sub(r"\\(?:begin|end)\{\w+\}", r"\\begin", text)
    names_a_figure = re.fullmatch(r"\\(?:angle|triangle|overline|odot) ?\{?\w{1,4}\}?", formula)
    words = re.findall(rf"(?<![\\\w{{])(?!(?:{FUNCTIONS})\b)[A-Za-z]{{3,}}|[^\x00-\x7f√°\u03b1-\u03c9]", formula)
    has_operator = re.search(rf"\\[A-Za-z]|[\^=<>√|]|\d!|[\w)] ?[+*] ?[\w(]|\b(?:{FUNCTIONS}) ?\(", formula)
    # Without an operator, only a term such as `2x` or `x/2 - 1` is one. A digit after a letter makes a code.
    is_term = re.fullmatch(r"[-a-z\u03b1-\u03c9\d./() ]+", formula) and not re.search(r"[a-z]\d|^[a-z. ]{2,}$", formula)
    if names_a_figure or has(COPULA, text) or not (len(words) <= 1 if has_operator else is_term and not words):
        return None
    return Expression(text) if has(r"[a-z\u03b1-\u03c9!]", text) else None


def _sentence(text: str) -> Reference | None:
    """Returns the number, the formula or the option that a sentence gives, as in "There are 7 cubes"."""
    if not has(COPULA, text) and count_words(text) < 5:
        return None
    predicate = re.split(COPULA, text)[-1].strip(": ")
    if predicate != text and (inner := _written(predicate) or _expression(predicate)) and not _number(predicate):
        return inner
    match quantities.stated_quantities(statement(text)):
        case [quantity] if quantity.formula and (has(r"\d", text) or has(r"^there (?:is|are)\b|[是为有]", text)):
            # The words after the number are part of the sentence, unless they name a unit.
            return Number(text, quantity if units.is_common(quantity.unit) else replace(quantity, unit=""))
    return None


def _split(text: str) -> tuple[list[str], str]:
    """Returns the items of a list and its brackets, which are empty if it has none."""
    enclosed = _BRACKETS.fullmatch(text)
    if enclosed and (parts := _split_outside_brackets(enclosed[2])):
        return parts, enclosed[1][-1] + enclosed[3][-1]
    return _split_outside_brackets(text, keeps_thousands=True), ""


def _split_outside_brackets(text: str, keeps_thousands: bool = False) -> list[str]:
    """Splits a text at its separators, and returns nothing if a bracket closes that it did not open."""
    thousands = r"|(?<=\d),\d{3}(?!\d)" if keeps_thousands or ", " in text else ""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"(?P<open>[({{\[])|(?P<close>[)}}\]]){thousands}|(?P<separator>{_SEPARATOR})", text):
        depth += {"open": 1, "close": -1}.get(token.lastgroup or "", 0)
        if depth < 0:
            return []
        if token["separator"] and not depth:
            parts.append(text[start : token.start()])
            start = token.end()
    return [part.strip(" '\"") for part in (*parts, text[start:])]
