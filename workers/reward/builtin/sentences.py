"""Reads the English or Chinese prose around an answer: what it states, what it denies and where it hedges."""

import re
from itertools import pairwise

from workers.reward.builtin.markup import CJK

# The words that join a subject to its value, as in "The total is 7".
COPULA = (
    r"(?:\b(?:is|are|was|were|be|equals?|has|have|shows?|says|reads|depicts|contains?)\b|(?<=[a-z])'s(?= )|[是为有])"
)
OR = r"(?:\b(?:or|either|versus)\b|或者?|还是)"
HEDGE = rf"(?:{OR}|\b(?:maybe|perhaps|possibl[ey]|alternative(?:ly)?|could|might|may be|also|otherwise)\b|可能|也许)"
_CORRECTION = (
    r"\b(?:wait|actually|sorry|oops|mistake|correction|wrong|instead|final(?:ly)?|no|re-?check\w*)\b|不对|更正|最终"
)
_CONCLUSION = r"(?:^|(?<=[,.;\n])) ?(?:(?:and )?(?:so|therefore|thus|hence|in total(?=,))\b|所以|因此|故|综上),? ?"

_NEGATION = (
    r"(?:\b(?:not|never|cannot|neither|nor|except|(?:rather|better|other) than|instead of|rules? out|eliminate|exclude"
    r"|whether|anything but|nicht|pas|não|не)|n't|\\neq?|!=)(?![a-z])|不是|不等于|不为|不选|不可能是|没有|并非|排除"
)
# What may stand between a negation and what it denies. "The one that is not correct is B" denies no B.
_FILLER = (
    r"be|an?|the|options?|choices?|equals?|to|exactly|think|believe|sure|say|that|have|contain|show|see|choose|pick|"
    r"really|possibly|it's|it is|there (?:is|are)|the (?:correct )?answer is|选项"
)
_NEGATED = re.compile(rf"(?:{_NEGATION})(?: ?(?:{_FILLER})){{0,6}}[ (]*$", re.IGNORECASE)
_DENIED = re.compile(
    r"\)? ?(?:(?:(?:is|are|would be) (?:clearly |also )?|[-:(] ?)(?:wrong|incorrect|(?<=is )false|impossible|ruled out)"
    r"|(?:is|are)(?: not|n't) (?:correct|right|true|it|possible|the (?:\w+ )?(?:answer|option|choice))"
    r"|can(?:not|'t) be|[?;] no(?:$|[,.;])|(?:选?项)?是?(?:错|不对|不正确|不是答案))",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(
    r"(?:\b(?:answers?(?: to (?:the|this) question)?|(?:correct|right|best|final|my) (?:options?|choices?))"
    r"(?: ?[:=\n]| - | (?:is|are|(?:would|should|must) be)\b ?:?)"
    r"|(?:答案|正确选项)(?:应该?)?(?:[是为选] ?:?|[\]:]| ?(?=\(?[A-Z]))|答:|(?:故|应|所以)选:?|####"
    # The same words in Spanish, Portuguese, Italian, French, German and Russian.
    r"|\b(?:respuesta|resposta|risposta|réponse|antwort|ответ)(?: (?:corre[ct]?t[ae]|finale?))?"
    r"(?: ?:| (?:es|[éè]|est|ist|lautet)\b ?:?)(?-i: ?l?a(?= \(?[A-J]\b))?)"
    r"(?! ?(?:not|n't)\b)\s*",
    re.IGNORECASE,
)
# A period before a lower-case letter is an abbreviation's, as in `E. coli`.
_ABBREVIATIONS = "approx sq Rs Mr Mrs Ms Dr St Mt Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"
_NO_ABBREVIATION = "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS.split())
_SENTENCE_END = re.compile(rf"(?:[.?]{_NO_ABBREVIATION}|(?<!\d)!) (?![a-z])|[.?]?\n")
_EXPLANATION = re.compile(
    r"(?<=\S)(?:(?:,? (?:because|since)\b|, (?:as|which|where)\b|,? ?因为)(?:[^.;\n]|\.\d)*+"
    rf"| ?\((?=[^()]{{0,200}}(?:[a-z]{{3}} |[{CJK}]{{2}}))[^()]{{1,200}}\))"
)
_CONTEXT = 80


def has(pattern: str, text: str) -> bool:
    """Returns whether the pattern occurs in the text, in any case."""
    return re.search(pattern, text, re.IGNORECASE) is not None


def count_words(text: str) -> int:
    """Counts the words of two or more letters. Two Chinese characters count as one."""
    return len(re.findall(rf"(?<![\\A-Za-z])[A-Za-z]{{2,}}|[{CJK}]{{2}}", text))


def follows_negation(before: str) -> bool:
    """Returns whether a text ends in words that deny what comes next, such as "cannot be option"."""
    return _NEGATED.search(before[-_CONTEXT:]) is not None


def is_denied(text: str, start: int, end: int) -> bool:
    """Returns whether the words before or after `text[start:end]` deny it."""
    return follows_negation(text[max(start - _CONTEXT, 0) : start]) or _DENIED.match(text, end) is not None


def offers_alternative(between: str) -> bool:
    """Returns whether the words between two answers offer both, and do not lead from the first to the second."""
    if has(rf"{_CORRECTION}|{_CONCLUSION}|\b(?:step|then|total)\b", between):
        return False
    return count_words(between) <= 1 or has(rf"{HEDGE}|\bif\b", between[-_CONTEXT:])


def after_lead_in(text: str) -> str | None:
    """Returns what follows the last words such as "The answer is", or None if there are none.

    If the answer before it is an alternative, the text starts there, and "or" joins the two.
    """
    lead_ins = [match for match in _LEAD_IN.finditer(text) if not is_denied(text, match.start(), match.start())]
    if not lead_ins:
        return None
    answers = [text[lead_ins[-1].end() :]]
    for later, earlier in pairwise(reversed(lead_ins)):
        first, *others = split_sentences(text[earlier.end() : later.start()]) or [""]
        between = " ".join(others) if others else first.partition(" ")[2]
        if not first or has(_CORRECTION, later[0]) or not offers_alternative(between):
            break
        answers.append(first)
    return " or ".join(reversed(answers))


def closing_answer(text: str) -> str | None:
    """Returns the answer that a text's last sentence announces, as in "So the answer is 7", or None if it has none."""
    stated = after_lead_in(text)
    if not stated or len(split_sentences(re.sub(r"^\(?[A-J][.)] ", "", stated))) > 1:
        return None
    *_, lead_in = _LEAD_IN.finditer(text)
    before = _SENTENCE_END.split(text[max(lead_in.start() - _CONTEXT, 0) : lead_in.start()] + "A")[-1]
    return None if has(rf"{HEDGE}|\b(?:if|suppose|assum\w+|unless)\b|如果|假设", before) else stated


def split_sentences(text: str) -> list[str]:
    """Returns the sentences and lines of a text, without their periods."""
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def is_afterthought(sentence: str) -> bool:
    """Returns whether a sentence that follows an answer hedges it, takes it back or is one more bare answer."""
    casts_doubt = has(HEDGE, re.sub(rf"(?<=\w ){OR}", "", sentence)) or has(r"^(?:wait|actually|no\b|不对)", sentence)
    return casts_doubt or (count_words(sentence) <= 1 and not has(r":$|=", sentence))


def statement(text: str) -> str:
    """Returns the part of a final answer that states it, without its lead-in and its explanation.

    Whatever hedges stays in, so that its candidates are seen.
    """
    stated = after_lead_in(text)
    first, *others = split_sentences(text if stated is None else stated) or [""]
    if stated is not None or count_words(first) <= 1:
        others = list(filter(is_afterthought, others))
    return "; ".join(map(without_explanation, (first, *others)))


def without_explanation(text: str) -> str:
    """Returns a text without clauses such as "because ..." and remarks in brackets, unless they hedge."""
    return _EXPLANATION.sub(lambda part: part[0] if has(HEDGE, part[0]) else "", text)


def conclusion(text: str) -> str:
    """Returns what follows the last word such as "therefore", or the whole text if it has none."""
    return re.split(_CONCLUSION, text, flags=re.IGNORECASE)[-1]
