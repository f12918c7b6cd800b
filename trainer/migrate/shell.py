"""Splits shell text into commands and expands its variables. Nothing is run, and no environment is read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from conf.errors import ConfigError
from conf.saved import SECRET_NAME
from trainer.migrate.substitution import arithmetic, command_output

COMPUTED = "\0"  # Marks text that only a running shell could give.
LOOKUP = "\ue000{}\ue001"  # Marks an interpolation for Hydra. The user's own text may hold `${...}`.
UNSET = re.compile(LOOKUP.format(r"oc\.env:(\w+)"))  # Matches a variable that the file does not set.
ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?P<appends>\+?)=(?P<value>.*)", re.DOTALL)


def _nested(opening: str, closing: str, depth: int = 6) -> str:
    """Returns a pattern for brackets around text that may hold more of them."""
    inner = f"|{_nested(opening, closing, depth - 1)}" if depth else ""
    return rf"\{opening}(?:[^{opening}{closing}]{inner})*+\{closing}"


_COMMAND = rf"\${_nested('(', ')')}|`[^`]*+`"
_BRACED = r"\$" + _nested("{", "}")
_DOUBLE = rf'"(?:\\.|{_COMMAND}|{_BRACED}|(?!\$\{{)[^"\\])*+"'
_ESCAPE = r"\\(?![^\S\n]*(?:\n|$)).|\\\n(?!\s|--)"  # A continuation that ends the word is no escape.
_WORD = rf"""(?:'[^']*+'|{_DOUBLE}|{_ESCAPE}|{_COMMAND}|{_BRACED}|(?!\$\{{)[^\s'"\\;&|<>()])++"""
_TOKEN = re.compile(
    # Skipped: spaces, continuations (also when pasted onto one line), comments, here-documents and redirections.
    r"(?P<skip>[^\S\n]+|\\[^\S\n]*\n|\\(?=\s|$)|#[^\n]*|`#[^`]*`"
    r"""|<<-?\s*['"]?(?P<mark>\w+).*?\n\s*(?P=mark)\b"""
    rf"|[\d&]?(?:>>?&?|<+)[^\S\n]*(?:{_WORD})?)"
    rf"|(?P<end>[\n;&|])|(?P<open>\()|(?P<close>\))|(?P<word>{_WORD})|(?P<stray>.)",
    re.DOTALL,
)
_EXPANSION = rf"(?P<command>{_COMMAND}|\$[\d@*#?!$])|(?P<variable>{_BRACED}|\$\w+)"
_UNQUOTED = re.compile(
    rf"(?P<ansi>\$'[^']*')|'(?P<single>[^']*)'|(?P<double>{_DOUBLE})|\\(?P<escaped>.)|{_EXPANSION}", re.DOTALL
)
_QUOTED = re.compile(rf'\\(?P<escaped>[$`"\\\n])|{_EXPANSION}')
_VARIABLE = re.compile(
    r"\$\{?(?P<name>\w+)(?P<all>\[[@*]\])?(?::?(?:(?P<sign>[-=])(?P<default>.*?)|\?[^}]*))?\}?", re.DOTALL
)
_IF_SET = re.compile(r"\$\{(?P<name>\w+)(?:\[[@*]\])?:?\+(?P<words>(?:[^{}]|\{[^{}]*\})*)\}")


@dataclass(frozen=True)
class Word:
    """One shell word, with the line that it is on."""

    text: str
    line: int
    items: list["Word"] | None = None  # The elements, if the word is an array assignment `NAME=( ... )`.
    is_missing: bool = False  # It stands for an array that the file does not set.


def commands(text: str) -> Iterator[list[Word]]:
    """Yields each command's words, still quoted, without comments and redirections."""
    words: list[Word] = []
    array: list[Word] | None = None
    line = 1
    for token in _TOKEN.finditer(text + "\n"):
        if token["stray"]:
            raise ConfigError(f"Line {line} opens a quote or a brace that is never closed. Close it.")
        if token["word"]:
            (words if array is None else array).append(Word(token[0], line))
        elif array is not None:
            array = None if token["close"] else array
        elif token["open"] and words and words[-1].text.endswith("="):
            words[-1] = Word(words[-1].text, line, array := [])
        elif words and not token["skip"]:
            yield words
            words = []
        line += token[0].count("\n")
    if array is not None:
        raise ConfigError(f"Line {words[-1].line} opens an array that is never closed. Add its `)`.")


@dataclass
class Variables:
    """The variables that a script has assigned so far, and their expansion."""

    values: dict[str, list[Word]] = field(default_factory=dict)  # A plain variable has one word.
    read: set[str] = field(default_factory=set)  # The names that were expanded somewhere.
    reassigned: set[str] = field(default_factory=set)  # The names that were given a second, different value.

    def assign(self, word: Word) -> None:
        """Applies an assignment: `NAME=value`, `NAME+=value` or `NAME=( ... )`."""
        parts = ASSIGNMENT.fullmatch(word.text)
        assert parts
        name, before = parts["name"], self.values.get(parts["name"], [])
        if SECRET_NAME.search(name):  # A secret's value is never stored, so that nothing can print it.
            value = [Word(LOOKUP.format(f"oc.env:{name}"), word.line)]
        elif word.items is not None:
            value = [*(before if parts["appends"] else []), *self.expand(word.items)]
        else:
            start = before[0].text if before and parts["appends"] else ""
            value = [Word(start + self._text(parts["value"], _UNQUOTED), word.line)]
        if (
            name in self.values
            and not parts["appends"]
            and [item.text for item in before] != [item.text for item in value]
        ):
            self.reassigned.add(name)
        self.values[name] = value

    def expand(self, words: list[Word]) -> list[Word]:
        """Returns the words with quotes removed, and variables and arrays expanded."""
        expanded: list[Word] = []
        for word in words:
            whole = _VARIABLE.fullmatch(word.text.strip('"'))
            if optional := _IF_SET.fullmatch(word.text):
                if any(item.text for item in self._items(optional["name"], word.line) if not item.is_missing):
                    inner = [Word(item.text, word.line) for command in commands(optional["words"]) for item in command]
                    expanded += self.expand(inner)
                else:
                    expanded += [item for item in self._items(optional["name"], word.line) if item.is_missing]
            elif whole and whole["all"]:
                items = self._items(whole["name"], word.line)
                if len(items) == 1 and word.text.startswith("$"):  # A plain variable, used as if it were an array.
                    items = [replace(items[0], text=part) for part in items[0].text.split()]
                expanded += items
            elif word.text.strip('"') not in ("$@", "${@}", "$*"):  # The script's own arguments are not in the file.
                text = self._text(word.text, _UNQUOTED)
                if whole and whole["sign"] == "=" and whole["name"] not in self.values:
                    self.values[whole["name"]] = [Word(text, word.line)]
                is_split = (whole and word.text.startswith("$")) or re.fullmatch(_COMMAND, word.text)
                expanded += [Word(part, word.line) for part in (text.split() if is_split else [text])]
        return expanded

    def _items(self, name: str, line: int) -> list[Word]:
        """Returns a variable's words, or one word marked as missing if the file does not set it."""
        self.read.add(name)
        return self.values.get(name, [Word(f"${name}", line, is_missing=True)])

    def _text(self, raw: str, pattern: re.Pattern[str]) -> str:
        """Removes the quotes and escapes that `pattern` finds in a word, and substitutes its variables."""

        def replacement(match: re.Match[str]) -> str:
            found = match[match.lastgroup or 0]
            match match.lastgroup:
                case "single":
                    return found
                case "double":
                    return self._text(found[1:-1], _QUOTED)
                case "escaped":
                    return found.strip("\n")
                case "variable":
                    return self._value(found)
                case "command":
                    return self._output(found) or COMPUTED
            return COMPUTED

        return pattern.sub(replacement, raw)

    def _output(self, substitution: str) -> str | None:
        """Returns the value of `$((...))` or `$(...)`, or None if only running it could tell."""
        if substitution.startswith("$((") and substitution.endswith("))"):
            return arithmetic(self._text(substitution[3:-2], _QUOTED), lambda name: self._value(f"${name}"))
        inner = substitution[1:-1] if substitution.startswith("`") else substitution[2:-1]
        if not re.fullmatch(r"\s*(expr|seq|basename)\s[^|;&<>]*", inner):
            return None
        words = [word.text for command in commands(inner) for word in self.expand(command)]
        return None if any(COMPUTED in word or UNSET.search(word) for word in words) else command_output(words)

    def _value(self, reference: str) -> str:
        """Returns the value of a reference such as `${NAME:-default}`, or an environment lookup if it is unknown."""
        parts = _VARIABLE.fullmatch(reference)
        if not parts:
            return COMPUTED
        name = parts["name"]
        self.read.add(name)
        value = " ".join(word.text for word in self.values.get(name, []))
        if not value and parts["default"] is not None and not SECRET_NAME.search(name):
            value = self._text(parts["default"], _UNQUOTED)
        elif name not in self.values:
            value = COMPUTED
        return LOOKUP.format(f"oc.env:{name}") if COMPUTED in value else value
