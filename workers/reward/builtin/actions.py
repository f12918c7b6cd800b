"""Reads GUI actions, in the spellings of UI-TARS, Qwen's tool calls, pyautogui, GUI-R1 and their relatives."""

import json
import re
from dataclasses import dataclass, replace

from workers.reward.builtin.extraction import final_answers
from workers.reward.builtin.sentences import OR, follows_negation, has, split_sentences

MAX_CHARACTERS = 4000  # Only so much of a text's end is read.
_SYNONYMS = {
    "click": "tap leftclick leftsingle singleclick",
    "doubleclick": "leftdouble doubletap dblclick",
    "rightclick": "rightsingle",
    "middleclick": "",
    "longpress": "longclick",
    "move": "moveto mousemove hover",
    "drag": "dragto leftclickdrag",
    "scroll": "hscroll vscroll",
    "swipe": "",
    "type": "write typewrite input inputtext typetext",
    "key": "press hotkey keypress presskey systembutton",
    "open": "openapp launch",
    "select": "",
    "wait": "",
    "answer": "",
    "finish": "finished complete done terminate stop",
}
_KINDS = {name: kind for kind, names in _SYNONYMS.items() for name in (kind, *names.split())}
_POINTING = ("click", "doubleclick", "rightclick", "middleclick", "longpress", "move", "drag")
_TYPING = ("type", "key", "open", "answer")
_BUTTON = re.compile(r"(?:press|navigate|go|keyboard)?(back|home|enter|recent)")
_DIRECTION = re.compile(r"(?<![a-z])(?:up|down|left|right)(?=wards?\b|\b)", re.IGNORECASE)
_KEY_NAMES = {"control": "ctrl", "return": "enter", "escape": "esc", "command": "cmd", "del": "delete"}

_STRING = r"""(?:"(?:\\.|[^"\\])*+"|(?<!\w)'(?:\\.|'(?=\w)|[^'\\])*+')"""
_BRACKETED = rf"""[(\[](?:{_STRING}|[^()\[\]]|[(\[][^()\[\]]*+[)\]])*+[)\]]"""
_ARGUMENT = re.compile(
    rf"""(?<!\w)["']?(?P<key>[A-Za-z_]\w*+)["']? ?[:=] ?(?P<value>{_STRING}|{_BRACKETED}|[^\s,{{}}()]*+)|{_STRING}"""
)
_VERB = r"(?<!\w)(?!or\b)(?:(?i:double|right|left|long)[- ](?=(?i:click|press|tap)))?[A-Za-z_]++"
_CALL = re.compile(rf"(?P<name>{_VERB})(?P<arguments> ?(?=\(){_BRACKETED})|{_STRING}")
_OBJECT = re.compile(rf"\{{(?:{_STRING}|[^{{}}]|\{{(?:{_STRING}|[^{{}}]|\{{[^{{}}]*+\}})*+\}})*+\}}")
_NUMBER = re.compile(r"(?<![\w.])-?\d{1,9}(?:\.\d{1,20})?(?!\d|[a-oq-z])")
_NAME_KEYS = ("action", "action_type", "name", "type", "function")
_TEXT_KEYS = (
    *("direction", "text", "content", "input_text", "value", "message"),
    *("keys", "key", "button", "app_name", "app", "status"),
)
_COORDINATES = re.compile(r"[(\[]?-?[\d.]+(?:(?:, ?-?[\d.]+){3}|, -?[\d.]+|,(?!\d{3}$)-?[\d.]+)[)\]]?")
_PLACE_KEY = re.compile(r"box|point|coord|pos|loc|element|target|^(?:start|end|from|to)|^[xy][12]?$")


@dataclass(frozen=True)
class Action:
    """One action, with the arguments that are graded."""

    kind: str
    places: tuple[tuple[float, ...], ...] = ()  # Points (x, y) and boxes (x1, y1, x2, y2). A drag has two.
    argument: str = ""  # The text that is typed, the keys, or the direction.
    has_unread_place: bool = False


def read_actions(value: object) -> list[Action]:
    """Returns the different actions in a response or in a row's answer, and none if it hedges between them."""
    text = "\n".join(final_answers(value)) if isinstance(value, str) else json.dumps(value, default=_as_json)
    text = re.sub(r"[^\S\n]+", " ", text[-MAX_CHARACTERS:])
    if calls := re.findall(r"<tool_call>((?:(?!</?tool_call>).)*+)", text, re.DOTALL):
        text = "\n".join(calls)
    # A thought comes before the label, and its numbers are no arguments.
    text = re.split(r"(?m)(?:^|(?<=[.>] )|(?<=>))\**(?:Actions?|actions?(?=:\n)|ACTION)\**:\**", text)[-1]
    text = re.sub(r"</?(?:point|bbox|box|action)>|<\|\w+\|>|```\w*", " ", text).strip()
    return list(dict.fromkeys(_from_objects(text) or _from_calls(text) or _from_words(text)))


def is_known(action: Action) -> bool:
    """Returns whether an action is one of the common kinds."""
    return action.kind in _SYNONYMS


def read_place(value: object) -> tuple[float, ...] | None:
    """Returns the point or the box in a column's value, or None if it has neither."""
    numbers = tuple(map(float, _NUMBER.findall(str(value))))
    return numbers if len(numbers) in (2, 4) and (not isinstance(value, str) or "," in value) else None


def normalize_argument(kind: str, text: str) -> str:
    """Returns what is compared of an action's text: the direction, the keys, or the words in lower case."""
    text = " ".join(text.casefold().split())
    if text in ("no input text", "none", "null"):
        return ""
    if kind in ("scroll", "swipe"):
        return " ".join(dict.fromkeys(_DIRECTION.findall(text)))
    if kind == "key":
        return "+".join(_KEY_NAMES.get(key, key) for key in re.findall(r"""[^\s+,'"\[\]]+""", text)) or text
    if kind == "finish":
        return text if text in ("success", "failure") else ""
    return "" if kind in (*_POINTING, "wait") else text


def _as_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _from_objects(text: str) -> list[Action]:
    actions = []
    for found in _OBJECT.findall(text):
        # OpenAI's tool calls hold their arguments as JSON text.
        found = re.sub(rf'(?<="arguments":) ?({_STRING})', lambda match: _unquote(match[1]), found)
        keywords, _ = _arguments(re.sub(r"\s+", " ", found))
        if name := next((keywords[key] for key in _NAME_KEYS if keywords.get(key)), None):
            actions.append(_action(name, keywords, ""))
    return actions


def _from_calls(text: str) -> list[Action]:
    calls = [call for call in _CALL.finditer(text) if call["name"] and not follows_negation(text[: call.start()])]
    if calls and has(rf"^[ ,]*{OR} ?[(\[]", text[calls[-1].end() :]):
        return []
    actions = {}
    for call in calls:
        keywords, positional = _arguments(re.sub(r"\s*\n\s*", " ", call["arguments"].strip()[1:-1]))
        action = _action(keywords.get("action") or keywords.get("action_type") or call["name"], keywords, positional)
        # With a space before its bracket, a word is prose, unless it is a verb that ends the line.
        if not call["arguments"].startswith(" ") or (is_known(action) and text[call.end() :][:1] in "\n."):
            actions[call.start()] = action
    known = list(filter(is_known, actions.values()))
    return known or ([actions[0]] if 0 in actions else [])


def _from_words(text: str) -> list[Action]:
    """Reads forms such as `CLICK [15, 25]`, `action: type, text: hi` and "I will click at (15, 25)"."""
    keywords, _ = _arguments(text)
    if name := keywords.get("action") or keywords.get("action_type"):
        return [_action(name, keywords, _ARGUMENT.sub(" ", text))]
    for sentence in [text] if has(r"^(?:type|input|write)\b", text) else reversed(split_sentences(text)):
        for verb in re.finditer(_VERB, sentence):
            if is_known(_action(verb[0], {}, "")):
                action = _action(verb[0], keywords, _arguments(sentence[verb.end() :])[1])
                hedges = action.kind != "type" and has(OR, sentence)
                return [] if hedges or follows_negation(sentence[: verb.start()]) else [action]
    first_word = re.match(_VERB, text)
    return [_action(first_word[0], *_arguments(text[first_word.end() :]))] if first_word else []


def _arguments(text: str) -> tuple[dict[str, str], str]:
    """Returns the keyword arguments, unquoted, and the text of the others."""
    found = [match for match in _ARGUMENT.finditer(text) if match["key"]]
    keywords = {match["key"].lower(): _unquote(match["value"]) for match in found}
    return keywords, _ARGUMENT.sub(lambda match: "" if _is_keyword(match) else match[0], text).strip(" ,:")


def _is_keyword(match: re.Match[str]) -> bool:
    return bool(match["key"]) and not match["value"].startswith("//")  # A URL's scheme is none.


def _unquote(text: str) -> str:
    if not re.fullmatch(_STRING, text):
        return text
    text = re.sub(r"(?:\\u[\da-fA-F]{4})+", lambda match: json.loads(f'"{match[0]}"'), text[1:-1])
    return re.sub(r"\\(.)", lambda match: {"n": "\n", "t": "\t"}.get(match[1], match[1]), text)


def _action(name: str, keywords: dict[str, str], positional: str) -> Action:
    word = re.sub(r"[\W_]", "", name.lower())
    if button := _BUTTON.fullmatch(word):
        return Action("key", argument=button[1])
    if directed := re.fullmatch(r"(scroll|swipe)(up|down|left|right)", word):
        word, keywords = directed[1], {**keywords, "direction": directed[2]}
    kind = _KINDS.get(word, word)
    if kind == "click":
        variant = "double" if keywords.get("clicks") == "2" else keywords.get("button", "")
        kind = _KINDS.get(f"{variant}click", kind)
    argument = _argument(kind, keywords, positional)
    if kind == "scroll" and not argument:
        argument = _scroll_direction(word, keywords, positional)
    return _with_places(Action(kind, argument=argument), keywords, positional)


def _argument(kind: str, keywords: dict[str, str], positional: str) -> str:
    """Returns the action's text, keys or direction, or the number of the element that it points at."""
    if kind in _POINTING:
        return next(
            filter(str.isdigit, (keywords.get("index", ""), keywords.get("id", ""), positional.strip("[]"))), ""
        )
    bare = "" if _COORDINATES.fullmatch(positional) else re.sub(r"^\[(.*)\]$", r"\1", positional)
    texts = [*map(keywords.get, _TEXT_KEYS), " ".join(map(_unquote, re.findall(_STRING, positional))) or bare]
    return next(filter(None, (normalize_argument(kind, text) for text in texts if text)), "")


def _scroll_direction(word: str, keywords: dict[str, str], positional: str) -> str:
    """Returns the direction of a scroll by an amount. As in pyautogui, a positive one is up, or right."""
    numbers = _NUMBER.findall(next(filter(None, map(keywords.get, ("pixels", "clicks", "amount"))), positional))
    sides = ("right", "left") if word == "hscroll" else ("up", "down")
    return sides[float(numbers[0]) < 0] if len(numbers) in (1, 3) else ""


def _place_numbers(kind: str, keywords: dict[str, str], positional: str) -> list[tuple[float, ...]]:
    """Returns the numbers of each argument that holds coordinates."""
    numeric = {key: value for key, value in keywords.items() if re.fullmatch(r"[-\d\s.,;()\[\]]+", value)}
    fields = [(key, value) for key, value in numeric.items() if _PLACE_KEY.search(key)]
    fields = fields or [(key, value) for key, value in numeric.items() if "," in value and key not in _TEXT_KEYS]
    sources = [value for _, value in sorted(fields, key=_x_first)]
    unquoted = re.sub(_STRING, "", positional).strip(", ")
    if not sources and kind in _TYPING:  # The digits of `type("10, 20")` and `type 555 1234` are text.
        sources = [unquoted] if _COORDINATES.fullmatch(unquoted) else []
    elif not sources:
        sources = [unquoted if _NUMBER.search(unquoted) else positional]
    return [tuple(map(float, _NUMBER.findall(source))) for source in sources]


def _x_first(keyword: tuple[str, str]) -> tuple[bool, bool]:
    """Orders keywords so that a start comes before an end, and x before y."""
    key = keyword[0]
    return bool(re.search(r"^(?:end|to)|2$|lift", key)), bool(re.search(r"(?:^|_)y\d?$", key))


def _with_places(action: Action, keywords: dict[str, str], positional: str) -> Action:
    """Adds the points or boxes in an action's arguments. A swipe's two points give its direction."""
    groups = _place_numbers(action.kind, keywords, positional)
    numbers = sum(groups, ())
    if len(groups) > 1 and all(len(group) in (2, 4) for group in groups):
        # A row may give both an element's box and a point in it.
        places = groups if action.kind in ("drag", "swipe", "scroll") else [max(groups, key=len)]
    elif len(numbers) == 4 and action.kind in ("drag", "swipe"):
        places = [numbers[:2], numbers[2:]]
    else:
        places = [numbers] if len(numbers) in (2, 4) else []
    names_a_box = any("box" in key and value not in ("None", "null", "[]") for key, value in keywords.items())
    if "width" in keywords or (not places and (names_a_box or (action.kind in _POINTING and len(numbers) > 1))):
        return replace(action, has_unread_place=True)
    places = [place for place in places if max(place) >= 0]  # GUI-R1 writes [-100, -100] for no point.
    if action.kind in ("swipe", "scroll") and len(places) == 2:
        across, down = (places[1][axis] - places[0][axis] for axis in (0, 1))
        direction = ("right", "left")[across < 0] if abs(across) > abs(down) else ("down", "up")[down < 0]
        return replace(action, argument=action.argument or direction)
    return replace(action, places=tuple(places))
