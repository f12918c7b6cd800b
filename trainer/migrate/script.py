"""Finds a job's flags in a file, which may hold a list of flags, shell arrays of flags, or a whole launch script."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from conf.errors import ConfigError
from trainer.migrate.shell import ASSIGNMENT, Variables, Word, commands

_FLAG = re.compile(r"(?P<name>--[A-Za-z][\w.-]*)(?:[=\s](?P<value>.*))?", re.DOTALL)
_DOTTED = re.compile(r"(?P<name>config|[a-z]\w*(?:\.\w+)+)=(?P<value>.*)", re.DOTALL)
_DECLARERS = {"export", "declare", "local", "readonly", "env", "-a", "-r", "-x"}
_KEYWORDS = {"if", "then", "elif", "else", "fi", "do", "done", "{", "}", *_DECLARERS}
_TORCHRUN = {"nproc-per-node": "$NPROC_PER_NODE", "nnodes": "$NNODES"}


@dataclass(frozen=True)
class Flag:
    """A command-line flag, a config key or a shell variable, with its values."""

    name: str  # The name as it was typed. A variable counts as the flag `$NAME`.
    place: str  # Such as `line 7`, or the name of a config file.
    values: list[str]

    def __str__(self) -> str:
        """Returns the flag's name and place. It leaves out the values, because any of them may be a credential."""
        return f"{self.name} ({self.place})"


@dataclass
class Command:
    """A command of the script, with its variables expanded."""

    program: list[Word]  # The words before its first flag.
    arguments: list[Word]
    variables: dict[str, list[Word]]  # As they are when it starts.

    @property
    def flags(self) -> dict[str, Flag]:
        return _flags(self.arguments)

    def runs(self, pattern: str) -> bool:
        """Returns whether the words that name the program end in the pattern."""
        return bool(re.search(rf"(^|[ /])({pattern})$", " ".join(word.text for word in self.program)))


@dataclass
class Script:
    """The flags and variables that were found in a file, and notes on what was skipped."""

    flags: dict[str, Flag]  # Keyed like `top-k`, `data.seed` or `$NAME`. The last of a repeated flag counts.
    expanded: set[str] = field(default_factory=set)  # The variables that were expanded into other values.
    notes: list[str] = field(default_factory=list)
    launcher: Command | None = None  # The command that starts the job, if the file has one.
    others: list[Command] = field(default_factory=list)  # The other commands that have flags, such as servers.

    def runs(self, pattern: str) -> bool:
        return bool(self.launcher and self.launcher.runs(pattern))


@dataclass(frozen=True)
class Choices:
    """What the user says about a script that the script itself does not."""

    variables: Mapping[str, str] = field(default_factory=dict)  # As if they were exported before it starts.
    job: int | None = None  # Which of several jobs to translate, from 1.
    swift_version: int | None = None


def read_script(text: str, program: str, choices: Choices, is_dotted: bool = False) -> Script:
    """Parses a file's text into its flags and variables, without running it.

    `program` matches the word that names the tool's training program. The flags after that word are the tool's, and
    those before it are the launcher's. With `is_dotted`, the tool's flags are written `section.key=value`.
    """
    syntax = _DOTTED if is_dotted else _FLAG
    variables = Variables({name: [Word(value, 0)] for name, value in choices.variables.items()})
    loose: list[Word] = []
    launchers: list[Command] = []
    others: list[Command] = []
    skipped: list[str] = []
    for words in commands(text):
        before = dict(variables.values)
        assigned = _assign(words, variables, syntax)
        words = variables.expand(words)
        arguments = launchers[-1].arguments if launchers else loose
        first = next((index for index, word in enumerate(words) if re.fullmatch(program, word.text)), len(words)) + 1
        if _starts_flags(words, syntax):
            arguments += words
            continue
        if _starts_flags(words[first:], syntax):
            launchers.append(Command(words[:first], words[first:], dict(variables.values)))
        elif words and not (arguments and arguments[-1].line == words[0].line):
            # A command on the flags' last line, such as `| tee`, is not worth a note.
            skipped.append(str(words[0].line))
            if first := next((index for index, word in enumerate(words) if _FLAG.fullmatch(word.text)), 0):
                others.append(Command(words[:first], words[first:], dict(variables.values)))
        for name in assigned if words else []:  # An assignment before a command holds for that command alone.
            variables.values.pop(name, None)
            variables.values |= {name: before[name]} if name in before else {}
    launcher = _choose(launchers, choices.job)
    for name, items in variables.values.items():
        # Arrays of flags may have been pasted without the command that uses them.
        if not launcher and name not in variables.read and _starts_flags(items, syntax):
            variables.read.add(name)
            loose += items

    job = launcher or Command([], [], variables.values)
    arguments = [*loose, *job.arguments]
    script = Script(_flags(arguments, syntax), {f"${name}" for name in variables.read}, [], launcher, others)
    if not script.flags:
        form = "key=value" if is_dotted else "--flag value"
        raise ConfigError(f"The file has no flag of this tool's training command. Give `{form}` lines, or the script.")
    _add_environment(script, job)
    for word in arguments:
        if word.is_missing:
            script.notes.append(f"{word.text} (line {word.line}) is not set in the file, so its flags are missing.")
    for name in sorted(variables.reassigned):
        script.notes.append(f"${name} is set more than once. Conditions are not evaluated, so the latest value counts.")
    if skipped:
        script.notes.append(f"Other commands are skipped, on these lines: {', '.join(dict.fromkeys(skipped))}.")
    return script


def commented_command(text: str, program: str) -> Command | None:
    """Returns the first command of a program that stands in the file's comments, as a server's often does."""
    for comment in re.finditer(r"(?m)^[ \t]*#(?:.*\\[ \t]*\n[ \t]*#)*.*", text):
        if not re.search(rf"\b({program})\s", comment[0]):
            continue
        uncommented = "\n" * text.count("\n", 0, comment.start()) + re.sub(r"(?m)^[ \t]*#+", "", comment[0])
        try:
            launcher = read_script(uncommented, program.rpartition(" ")[2], Choices()).launcher
        except ConfigError:  # The comment is a sentence that mentions the program.
            continue
        if launcher and launcher.runs(program):
            return launcher
    return None


def _assign(words: list[Word], variables: Variables, syntax: re.Pattern[str]) -> list[str]:
    """Removes and applies the assignments that a command starts with, and returns their names."""
    names = []
    while words and not syntax.fullmatch(words[0].text):
        if parts := ASSIGNMENT.fullmatch(words[0].text):
            names.append(parts["name"])
            variables.assign(words[0])
        elif words[0].text not in _KEYWORDS:
            break
        del words[0]
    return names


def _choose(launchers: list[Command], number: int | None) -> Command | None:
    if number is None and len(launchers) > 1:
        lines = " and ".join(str(command.program[0].line) for command in launchers)
        raise ConfigError(f"Lines {lines} each start a job. Choose one, as with --job 1.")
    if number is not None and not 1 <= number <= max(1, len(launchers)):
        raise ConfigError(f"There is no job {number} in the file, which has {max(1, len(launchers))}.")
    return launchers[(number or 1) - 1] if launchers else None


def _add_environment(script: Script, job: Command) -> None:
    """Adds the job's variables to the script's flags, and those of the launcher's flags that stand for a variable."""
    for name, value in job.variables.items():
        if value:
            place = f"line {value[0].line}" if value[0].line else "--var"
            script.flags[f"${name}"] = Flag(f"${name}", place, [word.text for word in value])
    for name, flag in _flags(job.program).items():
        if name in _TORCHRUN:
            script.flags[_TORCHRUN[name]] = Flag(flag.name, flag.place, flag.values[:1])
        else:
            script.notes.append(f"{flag} is dropped: it is the launcher's.")


def _starts_flags(words: list[Word], syntax: re.Pattern[str]) -> bool:
    return bool(words and (words[0].is_missing or syntax.fullmatch(words[0].text)))


def _flags(words: list[Word], syntax: re.Pattern[str] = _FLAG) -> dict[str, Flag]:
    """Groups words into flags. `--top_k` is keyed as `top-k`, since slime and ms-swift accept either."""
    flags: dict[str, Flag] = {}
    values: list[str] = []
    for word in words:
        if parts := syntax.fullmatch(word.text):
            values = [] if parts["value"] is None else [parts["value"]]
            key = parts["name"][2:].replace("_", "-") if syntax is _FLAG else parts["name"]
            flags[key] = Flag(parts["name"], f"line {word.line}", values)
        elif not word.is_missing:
            values.append(word.text)
    return flags
