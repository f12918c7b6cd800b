"""Reads the unit after a number, and converts between units. The only module that imports `pint`."""

import functools
import re
from fractions import Fraction
from typing import Any

from workers.reward.builtin.markup import CJK

CURRENCIES = {"$": "dollar", "US$": "dollar", "USD": "dollar", "€": "euro", "EUR": "euro", "£": "pound", "GBP": "pound"}
CURRENCIES |= {"¥": "yuan", "RMB": "yuan", "CNY": "yuan", "₹": "rupee", "Rs": "rupee"}
_CHINESE = (
    "毫米:mm 厘米:cm 分米:dm 千米:km 公里:km 米:m 毫克:mg 千克:kg 公斤:kg 克:g 吨:tonne 毫升:mL 升:L "
    "秒:s 分钟:min 小时:h 天:day 年:year 岁:year 摄氏度:degC 度:degree 元:yuan 美元:dollar 欧元:euro "
    "牛:N 焦:J 瓦:W 伏:V 安:A 欧:ohm 帕:Pa"
)
_CHINESE_UNITS = dict(pair.split(":") for pair in _CHINESE.split())
_SPELLINGS = (
    (r"(?i)(?:° ?|degrees? )?celsius|(?:° ?|degrees? )(?:C|centigrade)\b|^C$", "degC"),
    (r"(?i)(?:° ?|degrees? )?fahrenheit|(?:° ?|degrees? )F\b|^F$", "degF"),
    (r"°|\b[dD]egrees?\b|\bdeg\b", "degree"),
    (r"(?i)%|\bper ?cent\b", "percent"),
    (rf"(平方|立方)?({'|'.join(sorted(_CHINESE_UNITS, key=len, reverse=True))})", None),
    (r" ?(?:\\cdot|\*) ?", "*"),
    (r" ?/ ?|每", "/"),
    (r"\bkph\b", "km/h"),
    ("‰", "permille"),
    (r"\b(?:US|U\.S\.) dollars?\b|\bUSD\b", "dollar"),
    (r"[{}.]", ""),
)
# Short symbols are listed, because other short runs of letters are variables, as in `2xy`.
_SYMBOL = re.compile(
    r"[kcmdnμu]m|[kmμ]g|[mnμ]s|[mdμ][Ll]|[kMGmμ]?(?:[NJWVΩ]|Pa|Hz|eV|Wh)|[kmμ]A|[kKMGT]B|[pnμ]F|m?mol|k?cal|atm|psi|"
    r"rad|deg|min|sec|hrs?|yrs?|ft|yd|mi|lbs?|oz|[mk]ph|rpm|dB|px|cc|ha|sq|cu|Kg|Km|CM|MM|KG|KM|ML|[mgshL]"
)
_NAME = re.compile(
    r"(?i)(?:(?:kilo|centi|milli)?(?:met(?:er|re)|gram|lit(?:er|re)|second|watt|volt|joule|newton|ohm)|"
    r"inch|foot|feet|yard|mile|pound|ounce|ton|minute|hour|day|week|month|year|degree|deg[CF]|percent|dollar|cent|"
    r"euro|yuan|square|cubic)e?s?"
)
_SYMBOLS_AFTER_A_SPACE = "ACFKMTl"
_OTHER_WORDS = (
    "(?-i:an?)|and|or|but|is|are|was|were|of|to|at|as|so|on|by|it|if|for|from|with|than|that|which|the|not|because|since|"
    "total|exactly|altogether|here|there|maybe|perhaps|possibly|has|have|can|could|might|would|in(?= [A-Za-z\\d])"
)
_WORD = rf"(?!(?i:{_OTHER_WORDS})\b)[A-Za-zμΩ]++(?:(?<=sq)\.)?(?:\^(?:-?\d|\{{-?\d\}})|(?<=m)[23]\b)?"
_PHRASE = re.compile(
    rf" ?(?:[%‰]|°(?: ?[CF]\b)?|{_WORD}(?:(?: ?(?:/|\\cdot|\*) ?| ){_WORD}){{0,4}}"
    rf"|(?:(?![或和是为的还到至])[{CJK}]/?){{1,8}}|[$€£])"
)


def read_unit(text: str, position: int) -> tuple[str | None, int]:
    """Returns the unit or the counted noun at a position just after a number, and its end.

    The unit is empty if there is none, and None if a variable follows the number.
    """
    match = _PHRASE.match(text, position)
    if not match:
        return "", position
    phrase, has_space = match[0].strip(), match[0].startswith(" ")
    first = re.split("[^A-Za-zμΩ]", phrase)[0]
    if first in ("st", "nd", "rd", "th"):
        return "", position + len(first) + has_space
    is_word = has_space and (len(first) > 2 or first in ("in", *_SYMBOLS_AFTER_A_SPACE))
    is_unit = not first or is_word or _SYMBOL.fullmatch(first) or re.fullmatch("in|[a-z]*[aeiou][a-z]{3,}", first)
    # After a formula, a lone letter such as the h of `2\pi h` is a variable too.
    if not is_unit or (first in ("g", "s", "h") and not text[position - 1].isdigit()):
        return None, match.end()
    return CURRENCIES.get(phrase) or _respell(phrase), match.end()


def is_common(unit: str) -> bool:
    """Returns whether a phrase starts with a common unit. pint cannot tell: to it, even "cats" and "pins" are units."""
    first = re.split("[^A-Za-zμΩ]", unit)[0]
    return first in set(_SYMBOLS_AFTER_A_SPACE) or bool(_SYMBOL.fullmatch(first) or _NAME.fullmatch(first))


def convert(value: Fraction, unit: str, target: str) -> Fraction | None:
    """Returns the value in the target unit, or None if the two measure different things."""
    if unit == target or (unit == "degree" and target in ("degC", "degF")):
        return value
    source, destination = _pint_unit(unit), _pint_unit(target)
    if source is None or destination is None:
        # They are nouns, as in "7 red cubes" and "7 cubes", or names that pint does not know.
        words, wanted = (_singulars(text) for text in (unit, target))
        return value if words <= wanted or wanted <= words else None
    if source == destination:
        return value
    try:
        return Fraction(f"{_registry().Quantity(float(value), source).m_as(destination):.14g}")
    except (TypeError, ValueError, OverflowError):  # pint's DimensionalityError is a TypeError.
        return None


def _respell(phrase: str) -> str:
    def chinese(match: re.Match[str]) -> str:
        return _CHINESE_UNITS[match[2]] + {"平方": "^2", "立方": "^3", None: ""}[match[1]]

    for pattern, replacement in _SPELLINGS:
        phrase = re.sub(pattern, chinese if replacement is None else replacement, phrase)
    phrase = re.sub(r"(?<=m)(?=[23]\b)", "^", re.sub(r"\bcu ", "cubic ", phrase))
    return re.sub(rf"(?<=[A-Za-z\d])[{CJK}]+", "", phrase)


def _singulars(unit: str) -> set[str]:
    return {re.sub("e?s?$", "", re.sub("ies$", "y", word)) for word in re.findall(rf"[{CJK}]|[^ ]+", unit.lower())}


@functools.lru_cache(maxsize=1024)
def _pint_unit(phrase: str) -> Any:
    """Returns the unit that the most leading words name, as in "meters long", or None if pint knows none."""
    words = [word.lower() if len(word) > 3 and word.istitle() else word for word in phrase.split()]
    for count in range(len(words), 0, -1):
        try:
            return _registry().parse_units(" ".join(words[:count]))
        except Exception:  # pint's parser raises many kinds on words that are no unit.
            continue
    return None


@functools.cache
def _registry() -> Any:
    import pint  # Loading takes about a second, and most answers have no unit to convert.

    registry: Any = pint.UnitRegistry(on_redefinition="ignore")
    registry.define("dollar = [currency]")
    registry.define("cent = dollar / 100")
    return registry
