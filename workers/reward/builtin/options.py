"""Reads the option letters that an answer chooses."""

import re

from workers.reward.builtin.markup import CJK
from workers.reward.builtin.sentences import (
    COPULA,
    HEDGE,
    OR,
    after_lead_in,
    conclusion,
    has,
    is_afterthought,
    is_denied,
    split_sentences,
    without_explanation,
)

_OPTION = r"(?i:\b(?:options?|choices?|letter|answer) |选项|选择?)"
_JOINT = rf"(?:,? ?(?:(?i:and|or)\b|[&和与或]者?) ?|[,;/] ?|[ \n]|(?<=\)))(?:{_OPTION})?"
_ANY_CASE = r"(?:[(\[][A-Za-z][)\]]|(?<![A-Za-z\d])[A-Za-z](?![A-Za-z\d'])\)?)"
_ONLY_LETTERS = re.compile(rf"(?:{_OPTION}|(?i:both ))?({_ANY_CASE}(?:{_JOINT}{_ANY_CASE})*+)[!.]?")
# Outside brackets, and unless it labels the whole text, only a capital up to J is taken for an option.
_LETTER = (
    r"(?:(?<![A-Za-z\d])[(\[][A-Za-z][)\]]|^[A-Za-z](?=[.:)] )"
    r"|(?<![A-Za-z\d\\_^.°])[A-J](?![A-Za-z\d'_^]|-[A-Za-z]))"
)
_LETTERS = re.compile(rf"(?!I (?!is|and|or)[a-z]){_LETTER}(?:{_JOINT}(?![AI] (?!is|are|and|or)[a-z]){_LETTER})*+")
# Nothing in its spelling tells a species or a person's initials from an option with its text.
_SPECIES = (
    "coli|elegans|difficile|diff|albicans|auris|pylori|subtilis|cereus|anthracis|botulinum|tetani|perfringens|jejuni|"
    "trachomatis|thaliana|melanogaster|rerio|sapiens|erectus|histolytica|faecium|fumigatus|niger|pertussis|aegypti|"
    "neoformans|burgdorferi|lamblia|aureus|[a-z]+(?:ensis|iae|zae|[ai]lis|nii)"
)
_ABBREVIATION = re.compile(rf"\. ?(?:(?:{_SPECIES})\b|[A-Z]\. ?[A-Z][a-z])|\.[A-Z](?![A-Za-z])(?:\.|$)")
_LABEL_END = re.compile(r"[.:)](?= ?\S)|, ?(?![A-Z]\b)\S| - | ?\((?![a-z]\))")
_ENDS_A_CHOICE = re.compile(
    rf"$|[.,;:!?)\n]| ?[({CJK}]| -| [\d\\]| (?:is|are|because|since|as|which|but|not|seems|would|here|only)\b"
)
_CHOOSES = re.compile(
    rf"(?:{COPULA}|{HEDGE}|\b(?:choose|pick|select|go with|say|think|probably|likely|definitely|but)\b)[ :,]*$",
    re.IGNORECASE,
)
_IS_CHOSEN = re.compile(
    r"\)? ?(?:(?:is|are|seems) (?:also |equally )?(?:the )?(?:correct|right|true|best|answer|possible|plausible)"
    r"|(?:could|might|may) (?:also )?(?:be|work)|(?:also )?(?:works|fits)|(?:选?项)?[是也]?(?:正确|对|可能))"
)
_CONTEXT, _MAX_CHARACTERS = 30, 20_000


def only_letters(text: str) -> frozenset[str]:
    """Returns the letters of a text such as `B`, `(b)` or `A and C`, and none if it has anything else or hedges."""
    match = _ONLY_LETTERS.fullmatch(text)
    return _letters_in(match[1]) if match and not has(OR, text) else frozenset()


def joined_letters(text: str) -> frozenset[str]:
    """Returns the letters of a text such as `ACD`, and none if it has anything else."""
    run = text.strip("()[]")
    is_run = re.fullmatch("[A-J]+", run) or (re.fullmatch("[a-j]+", run) and list(run) == sorted(run))
    return frozenset(run.upper()) if is_run and len(set(run)) == len(run) else frozenset()


def labelled_option(text: str) -> tuple[str, str] | None:
    """Returns the letter and the words of one option, such as `B. Paris` or `(B) Paris`."""
    match = re.fullmatch(r"(?:\(([A-Ja-j])\)[.:]?|([A-J])[.:)]) ?(\S.*)", text)
    if not match or _ABBREVIATION.match(text, 1) or len(chosen_letters(text)) != 1:
        return None
    return (match[1] or match[2]).upper(), match[3]


def chosen_letters(text: str) -> frozenset[str]:
    """Returns the letters that a final answer chooses. An answer that hedges between letters chooses none."""
    stated = after_lead_in(text)
    if stated is None:
        return _chosen(conclusion(text), is_stated=False) or _chosen(text, is_stated=False)
    return _chosen(stated, is_stated=True)


def _chosen(text: str, is_stated: bool) -> frozenset[str]:
    if len(text) > _MAX_CHARACTERS:
        return frozenset()
    first = (split_sentences(text) or [""])[0]
    if letters := only_letters(text) or joined_letters(text):
        return letters
    opening = only_letters(first) or joined_letters(first.partition(",")[0]) if is_stated else frozenset()
    mentions = _mentions(text)
    if is_stated or (mentions and mentions[0].start() == 0):
        mentions = _opening_mentions(without_explanation(text)) or _opening_mentions(text)
        if _doubts(text) - _letters_of(mentions) - opening:
            return frozenset()
    letters = opening | _letters_of(mentions)
    between = text[mentions[0].start() : mentions[-1].end()] if mentions else ""
    return frozenset() if len(letters) > 1 and has(HEDGE, between) else letters


def _opening_mentions(text: str) -> list[re.Match[str]]:
    """Returns the mentions in the first sentence of an answer, in a list of options there, and those called right."""
    opening = (split_sentences(text) or [""])[0]
    listing = re.findall(r"\A.*(?:\n(?:- )?\(?[A-J][.:)].*)*", text)[0]
    return [
        mention
        for mention in _mentions(text)
        if mention.start() < len(opening)
        or (mention.start() < len(listing) and _is_label(mention))
        or _IS_CHOSEN.match(text, mention.end())
    ]


def _doubts(text: str) -> frozenset[str]:
    """Returns the letters that the sentences after an answer offer in its place."""
    others = split_sentences(text)[1:]
    if others and re.match(r"[A-J]\. [A-J](?:,| and) ", text):  # The option's own words, as in `D. A and B`.
        del others[0]
    return _letters_of([mention for sentence in filter(is_afterthought, others) for mention in _mentions(sentence)])


def _mentions(text: str) -> list[re.Match[str]]:
    """Returns the runs of letters that name options and are not denied. Others are prose, as in "A triangle"."""
    mentions: list[re.Match[str]] = []
    label = ""
    for match in _LETTERS.finditer(text):
        start, end = match.span()
        before = text[max(start - _CONTEXT, 0) : start]
        if _ABBREVIATION.match(text, end) or is_denied(text, start, end):
            continue
        opens_a_clause = not start or re.search(r"(?:\n(?:- )?|[,;] ?|\w\w\. |\b(?:and|or) )$", before)
        # In `A. one B. two`, only the order of the alphabet marks the B.
        is_next_label = _LABEL_END.match(text, end) and label and ord(match[0][0]) == ord(label) + 1
        is_named = match[0][0] in "([" or re.search(rf"{_OPTION}$", before) or _IS_CHOSEN.match(text, end)
        if (
            is_named
            or is_next_label
            or ((opens_a_clause or _CHOOSES.search(before)) and _ENDS_A_CHOICE.match(text, end))
        ):
            mentions.append(match)
            label = match[0][-1]
    return mentions


def _is_label(mention: re.Match[str]) -> bool:
    """Returns whether letters are written as in a list of options, and not after a word such as "option"."""
    text, (start, end) = mention.string, mention.span()
    is_named = re.search(rf"{_OPTION}$", text[max(start - _CONTEXT, 0) : start])
    return not is_named and (mention[0][0] in "([" or end == len(text) or _LABEL_END.match(text, end) is not None)


def _letters_in(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"(?<![A-Z])[A-Z](?![A-Z])", text.upper()))


def _letters_of(mentions: list[re.Match[str]]) -> frozenset[str]:
    return _letters_in(" ".join(mention[0] for mention in mentions))
