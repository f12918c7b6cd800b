"""Finds the numbers that a text states, each with its unit, and compares them."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction

from workers.reward.builtin import units
from workers.reward.builtin.number_words import with_digits
from workers.reward.builtin.sentences import COPULA, HEDGE, OR, conclusion, count_words, has, is_denied

# Two values are equal if they agree to six decimal places and also, which matters for small ones, to five digits.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = Fraction(5, 10**7), Fraction(1, 10**5)
_SCALES = {"hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7, "billion": 10**9}
_SCALES |= {"trillion": 10**12, "dozen": 12, "mn": 10**6, "bn": 10**9, "k": 10**3, "m": 10**6, "b": 10**9}
_SCALES |= {"千": 10**3, "万": 10**4, "百万": 10**6, "千万": 10**7, "亿": 10**8, "万亿": 10**12}
_SCALE = re.compile(
    r" ?((?i:hundred|thousand|lakh|million|crore|billion|trillion|dozen|mn|bn))s?\b"
    r"| ?(百万|千万|万亿|万|亿|千(?![米克瓦焦帕]))|(?<=\d)([kKMB])\b"
)

FUNCTIONS = "sqrt|sin|cos|tan|cot|sec|csc|arcsin|arccos|arctan|log|ln|exp"
# The library's grammar would misread these plain spellings.
_AS_LATEX = (
    (r"(?:√|(?<![\\A-Za-z])sqrt) ?(?:\(((?:[^()]|\([^()]*+\))*+)\)|\{([^{}]*)\}|([\d.]+|\w))", r"\\sqrt{\1\2\3}"),
    (r"(?<![\\A-Za-z])(pi|sin|cos|tan|log|ln)(?![A-Za-z])", r"\\\1"),
    (r"(?<![\d./^])(\d+) (\d+)/(\d+)", r"(\1+\\frac{\2}{\3})"),
    (r"\^(-?\d+(?:\.\d+)?)|\^\((-?[\d./]+)\)", r"^{\1\2}"),
    (r"(?<=\d) ?[xX*] ?(?=10\^)", r"\\times "),
    (r"(?<![\w.])(\d+(?:\.\d+)?)[eE](?:\+|(-))?0*(\d+)\b", r"\1\\times 10^{\2\3}"),
)
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})++|(?: \d{3})++(?!/))(?!,?\d)")

_DECIMAL = r"(?:\d++(?:\.\d++)?|\.\d++)"
_COMMAND = rf"\\(?:frac|pi|binom|{FUNCTIONS})(?![A-Za-z])"
_OPERATOR = r"(?:[-+*/^_:]|\\(?:times|cdot|div)(?![A-Za-z]))"
_GROUP = "(?!)"
for _ in range(6):  # A regular expression cannot count brackets, so their depth has a limit.
    _GROUP = rf"[({{\[](?:[\d. !°]|{_COMMAND}|{_OPERATOR}|{_GROUP})++[)}}\]]"
_TERM = rf"(?:{_DECIMAL}|{_COMMAND}|{_GROUP})"
# Terms are joined by an operator, or stand side by side as in `2 \sqrt{3}`. `6 7` and `7 (8)` are two numbers each.
_JOINT = rf"(?: ?(?!: ){_OPERATOR} ?-?|(?<=[a-z]) | (?=\\)|(?![\d.])|(?<=[a-z}}]))"
_CURRENCY = "|".join(map(re.escape, units.CURRENCIES))
_NUMBER = re.compile(
    rf"(?P<sign>[-+] ?)?(?:(?P<currency>{_CURRENCY})\.? ?)?(?P<formula>-?{_TERM}(?:!(?=.)|{_JOINT}{_TERM})*+)"
)
_PLAIN_VALUE = re.compile(
    rf"(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>{_DECIMAL})| ?\\(?:times|cdot) ?10\^\{{(?P<exponent>-?\d{{1,3}})\}})?"
)
# Times, ranges, dates and versions only look like arithmetic.
_NOT_ARITHMETIC = re.compile(r"[\d.]+(?: ?- ?[\d.]+)+|\d\d?:[0-5]\d(?!\d).*|\d+/\d+/\d+|\d+\.\d+\..*")
_PART_BEFORE = re.compile(
    r"(?:\b(?:than|least|most|over|under|above|below|up to|between|root of|half of|twice)|[<>]=?|\\(?:[lg]eq?|pm|mp)"
    rf"|大于|小于|超过|至少|至多|最多|不到|(?<![A-Za-z])[A-Za-z] ?{_OPERATOR}|\d\.|\^\{{?) ?$",
    re.IGNORECASE,
)
_PART_AFTER = re.compile(
    r" ?(?:\+|[<>]|\\(?!approx)[A-Za-z]|[*/^]|- ?[a-z]\b|\([a-z]\W|or (?:more|less|fewer|not)\b|以[上下]|\.\d)|[({]"
)
_NAME = re.compile(r"(?<![\w\\^])([A-Za-z](?:_\{?\w+\}?)?) ?= ?$")
_APPROXIMATELY = r"(?:about|around|approximately|approx\.?|roughly|exactly|only|equal to|\\approx|大?约)"
_CONTEXT = 40


@dataclass(frozen=True)
class Quantity:
    """A number in a text, with its unit."""

    formula: str | None  # LaTeX without variables. None for a bound, a range or a part of an expression.
    unit: str
    scale: int  # 1000 for "5 thousand".
    name: str  # The x of `x = 5`.
    start: int
    end: int

    @property
    def value(self) -> Fraction | None:
        """The number's value. Raises TimeoutError if math-verify gives up."""
        if self.formula is None:
            return None
        if (value := plain_value(self.formula)) is None:
            from workers.reward.builtin import algebra  # Loading takes seconds, and most numbers do without.

            value = algebra.evaluate(self.formula)
        return None if value is None else value * self.scale

    def equals(self, expected: "Quantity") -> bool:
        """Returns whether this is the expected quantity. Either may leave its unit out."""
        if self.formula is None or (self.name and expected.name and self.name != expected.name):
            return False
        if (self.formula, self.scale, self.unit) == (expected.formula, expected.scale, expected.unit):
            return True
        value, target = self.value, expected.value
        if value is None or target is None:
            return False
        if self.unit and expected.unit:
            converted = units.convert(value, self.unit, expected.unit)
            return converted is not None and are_close(converted, target)
        if self.unit.startswith("percent"):  # An answer under 1 is a share, so 0.5 is 50% and not 0.5%.
            return are_close(value / 100, target) or (are_close(value, target) and not 0 < abs(target) < 1)
        return are_close(value, target) or (expected.unit.startswith("percent") and are_close(value, target / 100))


def are_close(first: Fraction, second: Fraction) -> bool:
    """Returns whether two values are equal within the tolerance."""
    return abs(first - second) <= min(_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE * abs(second))


def plain_value(formula: str) -> Fraction | None:
    """Returns the value of a decimal, a simple fraction or a number in scientific notation, and None for any other."""
    unsigned = re.sub(rf"^\\frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}}$", r"\1/\2", formula.removeprefix("-"))
    if not (match := _PLAIN_VALUE.fullmatch(unsigned)) or not (bottom := Fraction(match["bottom"] or 1)):
        return None
    value = Fraction(match["top"]) / bottom * Fraction(10) ** int(match["exponent"] or 0)
    return -value if formula.startswith("-") else value


def as_latex(text: str) -> str:
    """Rewrites plain spellings, such as `3√2`, `7 3/4`, `1e-5` and `1,000`, as LaTeX."""
    text = _THOUSANDS.sub(lambda number: re.sub("[, ]", "", number[0]), text)
    for pattern, replacement in _AS_LATEX:
        text = re.sub(pattern, replacement, text)
    return text


def whole_quantity(text: str) -> Quantity | None:
    """Returns the quantity if the text is nothing but one, such as `x = 5 cm`, and None otherwise."""
    text = _prepare(text)
    match _find(text):
        case [found] if found.formula is not None and found.end == len(text):
            opening = rf"(?i)(?:(?:m ?)?(?:\\[a-z]+ ?)?[\w{{}}]* ?= ?)?(?:{_APPROXIMATELY} ?)?"
            is_name = found.unit[:1].isupper() and not units.is_common(found.unit)  # As in "12 Main Street".
            return found if re.fullmatch(opening, text[: found.start]) and not is_name else None
    return None


def stated_quantities(text: str) -> list[Quantity]:
    """Returns the quantities that a statement offers as its answer, without those that it denies or only works with."""
    for part in map(_prepare, (conclusion(text), text)):
        found = [
            quantity
            for quantity in _find(part)
            if not (quantity.formula and is_denied(part, quantity.start, quantity.end))
            and not has(rf"^(?:(?!{OR}|\band\b)[^,;=])*=", part[quantity.end : quantity.end + 5 * _CONTEXT])
        ]
        if found:
            return found if has(HEDGE, part) else _predicate(part, found)
    return []


def whole_formula(text: str) -> Quantity | None:
    """Returns a text without words as one quantity, if only math-verify can read it, such as `\\log_2 32`."""
    commands = r"\||\be\^|\\(?:log|ln|exp|arc[a-z]+|[lr](?:floor|ceil|vert)|sum|prod|int|lim|max|min|gcd)(?![a-z])"
    is_formula = has(commands, text) and not count_words(text) and not has(r"[;=]|\\approx", text)
    return Quantity(as_latex(text), "", 1, "", 0, len(text)) if is_formula else None


def is_rounding(text: str, exact: Quantity, rounded: Quantity) -> bool:
    """Returns whether the second quantity is the first one rounded, as in `5\\sqrt{3} \\approx 8.66`."""
    if not (has(_APPROXIMATELY + "|=", text) and re.fullmatch(rf"-?{_DECIMAL}", rounded.formula or "")):
        return False
    places, value = len((rounded.formula or "").partition(".")[2]), exact.value
    return value is not None and abs(value - (rounded.value or 0)) * 10**places <= Fraction(1, 2)


def _prepare(text: str) -> str:
    text = re.sub(r"(?i)^none$|(?<=\bthere are )(?:no|none)\b|(?<=\bthere is )(?:no|none)\b", "0", text)
    return as_latex(re.sub(r"百分之([\d.]+)", r"\1%", with_digits(text)))


def _find(text: str) -> list[Quantity]:
    found, position = [], 0
    while match := _NUMBER.search(text, position):
        start, position = match.span()
        before = text[max(start - _CONTEXT, 0) : start]
        if not re.search(r"\d|\\pi", match["formula"]):
            continue
        is_code = re.search(r"(?<![\\A-Za-z])(?:[A-Za-z]+_?|[A-Z]{2,}(?=-))$", before)
        if (is_code and not (match["sign"] and len(is_code[0]) == 1)) or text[start : position + 1] in ("2D", "3D"):
            continue
        scale, currency = 1, units.CURRENCIES.get(match["currency"] or "")
        if word := _SCALE.match(text, position) or (currency and re.compile(r"(m)\b").match(text, position)):
            scale, position = _SCALES[word[word.lastindex or 0].lower()], word.end()
        unit, position = units.read_unit(text, position)
        formula = ("-" if (match["sign"] or "").startswith("-") else "") + match["formula"]
        is_part = (
            unit is None
            or unit in ("squared", "cubed", "factorial")
            or _NOT_ARITHMETIC.fullmatch(match["formula"])
            or _PART_BEFORE.search(before + (match["sign"] or "") * bool(re.search(r"\b[a-z] ?$", before)))
            or _PART_AFTER.match(text, position)
        )
        name = _NAME.search(before)
        quantity = Quantity(formula, currency or unit or "", scale, name[1] if name else "", start, position)
        found.append(replace(quantity, formula=None) if is_part else quantity)
    return found


def _predicate(text: str, found: list[Quantity]) -> list[Quantity]:
    """Returns only the 45 of "The value in 2019 is 45" or "It is 45 in 2019", and otherwise all quantities."""

    def follows(words: str, quantity: Quantity) -> bool:
        return has(rf"(?:{words}) ?$", text[max(quantity.start - _CONTEXT, 0) : quantity.start])

    values = [
        one for one in found if follows(rf"(?:{COPULA}|=|\b(?:total|value)(?: of|:))(?: ?{_APPROXIMATELY})?", one)
    ]
    if len(values) != 1:
        return found
    subject = re.split(r";|\band\b", text[: values[0].start])[-1]
    place = r"\b(?:in|on|at|for|among|(?:in|on) (?:the|[a-z]+)|out of)"
    is_context = [
        one is values[0]
        or (0 < values[0].start - one.start <= len(subject) and count_words(subject) > 1)
        or follows(place, one)
        for one in found
    ]
    return values if all(is_context) else found
