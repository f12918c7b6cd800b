"""Compares words, names and codes, and reads a yes or a no."""

import re
import unicodedata

from workers.reward.builtin.markup import CJK
from workers.reward.builtin.number_words import with_digits
from workers.reward.builtin.sentences import COPULA, HEDGE, OR, conclusion, follows_negation, has

_YES, _NO = "yes|true|correct|是的?|对的?|正确", "no|false|incorrect|不是的?|否|不对|错的?|错误|不正确"
_YES_OR_NO = re.compile(
    rf"(?:(?<![\w-])|(?<=[是为或]))(?:(?P<yes>{_YES})|{_NO})"
    rf"(?= ?(?:$|[,;:.!?/()-]|{OR}|(?:and|it|there|they?|this|that|s?he|yes|no)\b))",
    re.IGNORECASE,
)
_PLACE = r"^ ?(?:(?:located|made|called|named|probably|likely|clearly) )?(?:(?:in|on|at|to|of) )?"


def normalize(text: str) -> str:
    """Returns the text without case, accents, spaces, punctuation and articles. Signs that tell values apart stay."""
    text = re.sub(r"(?i)^(?:\\(?:angle|triangle|overline|odot)|angle |triangle )(?= ?\{?[A-Z]{1,3}\}?$)", "", text)
    text = with_digits(text).casefold().replace("&", " and ").replace("\\times", "x")
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text))
    text = re.sub(r"^(?:an?|the) (?=\w\w)|(?<= )the ", "", text.strip())
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|\b0(?=\d:\d\d)", "", text)
    # A separator between digits stays, since 1-23 is not 12-3. So does a sign, as in `C++`, `B-` and `-5`.
    text = re.sub(r"(?<=\d)[-\s/,;:()]+(?=\d)", "|", text)
    text = re.sub(r"(?<![\w)])-(?=\d)|-$", "\N{MINUS SIGN}", re.sub(r"(?<=\d)\.(?=\d)", "·", text))
    return re.sub(r"""[-\s.,;:!?'"()\[\]{}_/\\《》]""", "", text)


def is_same_text(stated: str, expected: str) -> bool:
    """Returns whether a statement is the expected text. Either may be one plain sentence that gives the other."""
    given, wanted = set(_readings(stated)), normalize(expected)
    if wanted and wanted in given:
        return True
    # "The color is red" accepts "red" and "It is red", but not "The ball is red".
    subject, predicate = _subject_and_predicate(expected)
    has_no_subject = has(r"^(?:it|this|that|they)? ?$", _subject_and_predicate(stated)[0])
    return has(r"^(?:the|it|this|they)\b", subject) and has_no_subject and normalize(predicate) in given - {""}


def _readings(stated: str) -> list[str]:
    """Returns what a statement may give as its answer, normalized: all of it, or one side of its verb."""
    sentence = conclusion(stated)
    subject, predicate = _subject_and_predicate(sentence)
    readings = [stated, sentence, re.sub(r"(?i)^(?:in|on|at|to) (?=the )", "", stated)]
    if not has(rf"{OR}|;|\bnot\b|n't\b|\bnever\b|[不没]", subject):
        readings += [predicate, re.sub(_PLACE, "", predicate), re.sub(rf"(?<=[{CJK}])的$", "", predicate)]
        # "Paris is the capital" gives Paris, where "The cat is left of the dog" may be about either.
        if has(r"^(?:the |correct$|right$)", predicate) and not has(rf"{HEDGE}|{COPULA}|[,;]|\bwrong\b", predicate):
            readings.append(subject)
    return list(map(normalize, readings))


def _subject_and_predicate(sentence: str) -> tuple[str, str]:
    """Splits a sentence at its main verb. Without one, both parts are empty."""
    verb = re.search(rf"(?<!that )(?<!which )(?<!who ){COPULA}", sentence, re.IGNORECASE)
    return (sentence[: verb.start()], sentence[verb.end() :].lstrip(": ")) if verb else ("", "")


def opening_yes_or_no(text: str) -> bool | None:
    """Returns the yes or no that a text opens with, as in "No, it is red", and None if it has none."""
    match = _YES_OR_NO.match(text)
    return bool(match["yes"]) if match and not has(r"^(?:\.? ?\d|-\w|/)", text[match.end() :]) else None


def stated_yes_or_no(text: str) -> set[bool]:
    """Returns every yes and no that a statement gives. "Not true" gives a no, and the "no" of "no dog" nothing."""
    stated = set()
    for match in _YES_OR_NO.finditer(text):
        stated.add(bool(match["yes"]) != follows_negation(text[max(match.start() - 40, 0) : match.start()]))
    return stated
