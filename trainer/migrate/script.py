"""Finds a job's flags in a file, which may hold a list of flags, shell arrays of flags, or a whole launch script."""

import re
from dataclasses import dataclass

from conf.errors import ConfigError
from trainer.migrate.shell import ASSIGNMENT, Variables, Word, commands

_FLAG = re.compile(r"(?P<name>--[A-Za-z][\w.-]*)(?:[=\s](?P<value>.*))?", re.DOTALL)
_DECLARERS = {"export", "declare", "local", "readonly", "env", "-a", "-r", "-x"}
_KEYWORDS = {"if", "then", "elif", "else", "fi", "do", "done", "{", "}", *_DECLARERS}
_TORCHRUN = {"nproc-per-node": "$NPROC_PER_NODE", "nnodes": "$NNODES"}


@dataclass(frozen=True)
class Flag:
    """A command-line flag or a shell variable in the script, with its values."""

    name: str  # The name as it was typed. A variable counts as the flag `$NAME`.
    line: int
    values: list[str]

    def __str__(self) -> str:
        """Returns the flag's name and line. It leaves out the values, because any of them may be a credential."""
        return f"{self.name} (line {self.line})"


@dataclass
class Script:
    """The flags and variables that were found in a file, and notes on what was skipped."""

    flags: dict[str, Flag]  # Keyed like `top-k` or `$NAME`. The last of a repeated flag counts.
    expanded: set[str]  # The variables that were expanded into other values.
    notes: list[str]


def read_script(text: str, program: re.Pattern[str]) -> Script:
    """Parses a file's text into its flags and variables, without running it.

    `program` matches the word that names the tool's training program. The flags after that word are the tool's, and
    those before it are the launcher's.
    """
    variables = Variables()
    arguments: list[Word] = []
    launchers: list[list[Word]] = []
    skipped: list[str] = []
    for words in commands(text):
        while words and (words[0].text in _KEYWORDS or ASSIGNMENT.fullmatch(words[0].text)):
            if (word := words.pop(0)).text not in _KEYWORDS:
                variables.assign(word)
        words = variables.expand(words)
        first = next((index for index, word in enumerate(words) if program.fullmatch(word.text)), len(words)) + 1
        if _starts_flags(words):
            arguments += words
        elif _starts_flags(words[first:]):
            launchers.append(words[:first])
            arguments += words[first:]
        elif words and not (arguments and arguments[-1].line == words[0].line):
            # A command on the flags' last line, such as `| tee`, is not worth a note.
            skipped.append(str(words[0].line))
    if len(launchers) > 1:
        lines = " and ".join(str(words[0].line) for words in launchers)
        raise ConfigError(f"Lines {lines} each start a job. Keep one of them.")
    for name, items in variables.values.items():
        # Arrays of flags may have been pasted without the command that uses them.
        if not launchers and name not in variables.read and _starts_flags(items):
            variables.read.add(name)
            arguments += items

    script = Script(_flags(arguments), {f"${name}" for name in variables.read}, [])
    if not script.flags:
        raise ConfigError(
            "The file has no flag of this tool's training command. Give `--flag value` lines, or the script."
        )
    for name, value in variables.values.items():
        if value:
            script.flags[f"${name}"] = Flag(f"${name}", value[0].line, [word.text for word in value])
    for name, flag in _flags(launchers[0] if launchers else []).items():
        if name in _TORCHRUN:
            script.flags[_TORCHRUN[name]] = Flag(flag.name, flag.line, flag.values[:1])
        else:
            script.notes.append(f"{flag} is dropped: it is the launcher's.")
    for word in arguments:
        if word.is_missing:
            script.notes.append(f"{word.text} (line {word.line}) is not set in the file, so its flags are missing.")
    for name in sorted(variables.reassigned):
        script.notes.append(f"${name} is set more than once. Conditions are not evaluated, so the latest value counts.")
    if skipped:
        script.notes.append(f"Other commands are skipped, on these lines: {', '.join(dict.fromkeys(skipped))}.")
    return script


def _starts_flags(words: list[Word]) -> bool:
    return bool(words and (words[0].is_missing or _FLAG.fullmatch(words[0].text)))


def _flags(words: list[Word]) -> dict[str, Flag]:
    """Groups words into flags, keyed by name with dashes for underscores, since both tools accept either."""
    flags: dict[str, Flag] = {}
    values: list[str] = []
    for word in words:
        if parts := _FLAG.fullmatch(word.text):
            values = [] if parts["value"] is None else [parts["value"]]
            flags[parts["name"][2:].replace("_", "-")] = Flag(parts["name"], word.line, values)
        elif not word.is_missing:
            values.append(word.text)
    return flags
