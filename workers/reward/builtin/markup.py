"""Removes what only styles an answer: Markdown, LaTeX's fonts, spacing and delimiters, and full-width characters."""

import re
import unicodedata

CJK = "\u4e00-\u9fff"

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}", "-"),
        **dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'"),
        **dict.fromkeys("“”「」", '"'),
        **dict.fromkeys("`\N{ZERO WIDTH SPACE}\ufeff", ""),
        **dict.fromkeys("·⋅", "\\cdot "),
        **{"\N{EM DASH}": " - ", "\N{FRACTION SLASH}": "/", "\N{RATIO}": ":", "。": ". ", "、": ", "},
        **{"【": "[", "】": "]", "\N{MULTIPLICATION SIGN}": "\\times ", "÷": "\\div ", "π": "\\pi ", "∞": "\\infty "},
        **{"≤": "\\le ", "≥": "\\ge ", "≠": "\\ne ", "≈": "\\approx ", "±": "\\pm ", "\N{UNION}": "\\cup "},
        **{"∠": "\\angle ", "△": "\\triangle ", "∈": "\\in ", "∅": "\\emptyset "},
    }
)
_FONT = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|underline) ?\{((?:[^{}]|\{[^{}]*+\})*+)\}"
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\{,\}|,\\! ?", ","),
        (r"(?<!\\)\\[][()!]|\\(?:left|right|displaystyle|rm|bf|[bB]igg?)\b|</?(?:b|i|em|strong)>", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad\b|~(?! ?\d)|(?<!\d)(?<!\d )~", " "),
        # A dollar sign before a digit never closes a formula, so that `$5 or $6` keeps both of its signs.
        (r"(?<!\\)\$\$?((?:\\.|[^$\\]){1,500}+)\$\$?(?!\d)", r"\1"),
        (r"(?<![A-Za-z0-9)*_])(\*{1,3}|__)(?=\S)([^*\n]{1,500}?)\1(?![A-Za-z0-9(])", r"\2"),
        (r"(?<=[A-Za-z0-9)])\*\*(?=[-A-Za-z0-9(])", "^"),
        (r"\*\*|(?m:^(?:#{1,3}|•) )", ""),
        (r"\\([%$&#])", r"\1"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\varnothing", r"\\emptyset"),
        (r" +", " "),
        (r"(?<!\\)\{ ", "{"),
        (r" (?=[{}^])|(?<=\^) ", ""),
        (r" ?(?:\^\\circ\b|\^\{\\circ\}|\\(?:text)?degree\b|\^\{?°\}?)", "°"),
        (r"\\mu ?(?=[A-Za-z]\b)", "μ"),
        (r"(?<=[\dkM ])\\Omega\b", "Ω"),
        (r"\s*\n\s*", "\n"),
        # Of a JSON object, only its answer counts.
        (r'(?s)^\s?(?:json\s)?\{(?>(?:.*,)?\s?"(?:final_)?answer": ?)(?>(.*?)(?=,\s?"\w+":|\s?\}\s?$)).*\}\s?$', r"\1"),
    )
]


def plain(text: str) -> str:
    """Returns the text without styling, with single spaces and line breaks, and without quotes or a last period."""
    # NFKC would turn 10² into 102, 1½ into 11/2, ①② into 12, and a degree's look-alikes into letters.
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", re.sub("[º˚]", "°", text))
    text = re.sub("(?<=[①-⑳])(?=[①-⑳])", ", ", text)
    text = unicodedata.normalize("NFKC", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)).translate(_SYMBOLS)
    text = re.sub(r"[^\S\n]+", " ", text)
    for _ in range(2):  # A font may be inside another.
        text = _FONT.sub(lambda font: " " * font.string[font.start() - 1 : font.start()].isalnum() + font[1], text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.strip().rstrip(". ")
    return re.sub(r"""^(["'])([^"']*)\1$""", r"\2", text).rstrip(". ")
