"""Rewrites English and Chinese number words as digits."""

import re

from workers.reward.builtin.markup import CJK

_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_DIGITS = {word: value for value, word in enumerate(_ONES.split())}
_DIGITS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_DIGITS |= {character: value for value, character in enumerate("零一二三四五六七八九")} | {"两": 2}
_MULTIPLIERS = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_MULTIPLIERS |= {"十": 10, "百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}
_PARTS = {
    "half": 2,
    "halves": 2,
    "third": 3,
    "quarter": 4,
    "fourth": 4,
    "fifth": 5,
    "sixth": 6,
    "eighth": 8,
    "tenth": 10,
}

_SMALL = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[- ](?:{'|'.join(_ONES.split()[1:10])}))?|{_ONES.replace(' ', '|')})\b"
_LARGE = r"(?:hundred|thousand|million|billion)\b"
_ENGLISH = re.compile(
    rf"\b(?:{_SMALL}|a(?= {_LARGE}))(?: {_LARGE}(?:(?: and)? {_SMALL})?){{0,8}}"
    rf"(?:[- ](?P<part>{'|'.join(_PARTS)})s?\b)?",
    re.IGNORECASE,
)
# A numeral inside a word, as in 三角形, is no number: it must end the phrase, or come before a measure word.
_CHINESE = re.compile(
    r"(?<![\d第])(?<!\d )[零一二两三四五六七八九十][零一二两三四五六七八九十百千万亿]{0,15}"
    rf"(?=[个只条张本辆人名位种次块根颗件座朵支头匹棵岁天年元米厘度倍或]|[^{CJK}]|$)"
)


def with_digits(text: str) -> str:
    """Returns the text with its number words as digits."""
    text = _ENGLISH.sub(_english, text)
    text = _CHINESE.sub(lambda match: str(_value(list(match[0]))), text)
    text = re.sub(r"(?i)(\d) and a half\b", r"\1.5", re.sub(r"(?i)^(?:a )?half$", "1/2", text))
    return re.sub(r"(?i)(?:(?<!\d )\b(?:negative|minus) |负)(?=\d)", "-", text)


def _english(match: re.Match[str]) -> str:
    before = match.string[max(match.start() - 40, 0) : match.start()]
    follows_article = re.search(r"(?i)\b(?:the|this|that|which|each|no)(?: (?!is|are|has)\w+)? $", before)
    if match[0] == "one" and (follows_article or match.string.startswith(" of which", match.end())):
        return match[0]  # As in "the red one".
    value = _value(re.findall("[a-z]+", match[0].lower()))
    return f"{value}/{_PARTS[match['part'].lower()]}" if match["part"] else str(value)


def _value(words: list[str]) -> int:
    """Adds up digits and multipliers. A multiplier also takes the smaller terms before it, as in 三百二十万."""
    terms: list[int] = []
    for word in words:
        if word in _DIGITS:
            terms.append(_DIGITS[word])
        elif word in _MULTIPLIERS:
            factor = 0
            while terms and terms[-1] < _MULTIPLIERS[word]:
                factor += terms.pop()
            terms.append((factor or 1) * _MULTIPLIERS[word])
    return sum(terms)
