"""The state and the flag readers that all translators have in common."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml

import conf
from conf.errors import ConfigError, suggest
from conf.saved import replace_login
from conf.schema import Config
from conf.setting import walk
from conf.text_files import decode
from trainer.migrate.arguments import format_value
from trainer.migrate.script import Flag, Script
from trainer.migrate.shell import COMPUTED, UNSET

MODEL, ACTOR, REF, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "ref", "rollout"))
OPTIM, FSDP, VALIDATION = f"{ACTOR}.optim", f"{ACTOR}.fsdp_config", f"{ROLLOUT}.val_kwargs"
CORRECTION, MULTI_TURN = "algorithm.rollout_correction", f"{ROLLOUT}.multi_turn"
NO_LIMIT = 4096  # The length limit in tokens where the other tool has none and LookOnce needs one.

_FIELDS = {key: member for key, _, member in walk(Config())}
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_OFF = ("false", "none", "null", "0")
# `#100` is a number of rows, where `#token=...` is a credential.
_URL_QUERY = re.compile(r"(://[^?#\s]*)(?:\?\S*|#(?!\d+$)\S*)")
_PROSE = ("system", "response-prefix", "data.system_prompt", "data.format_prompt", "data.override_chat_template")
_NOTES_APART = 3  # More flags than this that are dropped for one reason share a note.

T = TypeVar("T")


@dataclass(frozen=True)
class Rules:
    """What happens to the flags of a tool that are not translated.

    Each key is a list of names, separated by spaces. A name may have a `*`.
    """

    # These change what is trained, unless they are off. A value says why they cannot be carried over.
    refused: Mapping[str, str] = field(default_factory=dict)
    # These change what is trained, unless they have one of the values that are listed.
    fixed: Mapping[str, str] = field(default_factory=dict)
    # These are harmless. A value says why.
    dropped: Mapping[str, str] = field(default_factory=dict)


class Migration:
    """Reads a script's flags, and collects the overrides, notes and problems that they translate to.

    A method that is given a flag's name marks the flag as handled. A reader that meets a bad value records the problem
    and returns the default, so that `finish` can report all problems at once.
    """

    def __init__(self, script: Script, folder: Path) -> None:
        self.script = script
        self.notes = list(script.notes)
        self.problems: list[str] = []
        self.has_bad_value = False  # If so, whatever is worked out from the flags may be wrong.
        self.overrides: dict[str, Any] = {}
        self._folder = folder
        self._handled: set[str] = set()

    def texts(self, name: str) -> list[str]:
        """Returns a flag's values, or an empty list if it is absent. URLs lose their login and query."""
        if not (flag := self._take(name)):
            return []
        if not flag.values:
            return self._bad(name, "has no value. Give it one", [])
        if any(COMPUTED in value for value in flag.values):
            return self._bad(name, "has a value that only a running shell could give. Write the value out", [])
        if name in _PROSE:  # A URL in a prompt is part of what the model is trained on.
            return flag.values
        values = [_URL_QUERY.sub(r"\1", replace_login(value, name, "")) for value in flag.values]
        if values != flag.values:
            self.notes.append(f"{flag} loses the login or query of its URL, which may be a credential.")
        return values

    def text(self, name: str) -> str | None:
        """Returns a flag's single value, or None if it is absent."""
        values = self.texts(name)
        if len(values) > 1 and all(map(UNSET.fullmatch, values[1:])):
            self.note(name, "is followed by a variable that the file does not set, so any flags in that are missing")
        elif len(values) > 1:
            return self._bad(name, f"takes one value, and has {len(values)}. Quote it, or remove some", None)
        return values[0] if values else None

    def switch(self, name: str, default: bool = False) -> bool:
        """Returns a boolean flag's value. A flag that is given without a value is true."""
        if (flag := self._take(name)) and flag.values and not all(map(UNSET.fullmatch, flag.values)):
            return self.choice(name, _BOOLEANS, str(default).lower())
        if flag and flag.values:
            self.note(name, "counts as on: the variable after it is not set in the file")
        return bool(flag) or default

    def choice(self, name: str, meanings: Mapping[str, T], default: str) -> T:
        """Returns the entry of `meanings` for a flag's value, or for `default` if the flag is absent."""
        typed = (self.literal(name) or default).lower()
        if typed not in meanings:
            return self._bad(name, f"can be carried over only as one of: {', '.join(meanings)}", meanings[default])
        return meanings[typed]

    def number(self, name: str, default: float) -> float:
        """Returns a flag's value as a finite number, or `default` if it is absent."""
        text = self.literal(name)
        number = None if text is None else self._parse(name, text, float)
        return default if number is None else number

    def numbers(self, name: str, kind: type = float) -> list[Any]:
        """Returns all of a flag's values as `kind`, int or float."""
        return [number for text in self.texts(name) if (number := self._parse(name, text, kind)) is not None]

    def count(self, name: str, default: int) -> int:
        """Returns a flag's value as a positive integer, or `default` if it is absent."""
        text = self.literal(name)
        if text is None or (number := self._parse(name, text, int)) is None:
            return default
        return number if number >= 1 else self._bad(name, "must be at least 1. Correct it", default)

    def mapping(self, name: str, example: str) -> dict[str, Any]:
        """Returns a flag's JSON object, whose values must be plain, or an empty one if the flag is absent."""
        try:
            entries = json.loads(self.text(name) or "{}")
        except (ValueError, RecursionError):
            entries = None
        if not isinstance(entries, dict) or any(isinstance(value, dict | list) for value in entries.values()):
            return self._bad(name, f"must be JSON with plain values, as in '{example}'", {})
        return entries

    def literal(self, name: str) -> str | None:
        """Returns a flag's value, which must not depend on a variable that the file does not set.

        Other values are computed from this one, so it cannot be left to an environment lookup at launch.
        """
        text = self.text(name)
        if text and (unset := UNSET.search(text)):
            fix = f"Give it a plain value in the file, or add --var {unset[1]}=VALUE"
            return self._bad(name, f"needs ${unset[1]}. {fix}", None)
        return text

    def file_text(self, name: str) -> str | None:
        """Returns the content of the file that a flag names, or None if the flag is absent."""
        if not (path := self.literal(name)):
            return None
        try:
            return decode(Path(self.locate(path)).read_bytes())
        except UnicodeDecodeError:
            return self._bad(name, "names a file that is not UTF-8 text. Save it as UTF-8", None)
        except (OSError, ValueError):
            return self._bad(name, f"names {path}, which cannot be read. Run this where the job was run", None)

    def locate(self, path: str) -> str:
        """Returns a relative path as it is seen from here. It may be relative to a folder that holds the script."""
        for folder in (Path(), self._folder, *self._folder.absolute().parents):
            if os.path.isfile(folder / path):
                return path if folder == Path() else str(folder / path)
        return path

    def copy(self, table: Mapping[str, tuple[str, Any]]) -> None:
        """Sets overrides from flags that mean exactly what a config key means.

        `table` maps each flag to its key and the tool's default. An absent flag whose default is None sets nothing.
        """
        for name, (key, default) in table.items():
            kinds = get_args(_FIELDS[key].type) or [_FIELDS[key].type] if key in _FIELDS else [str]
            kind = next((kind for kind in (bool, float, int) if kind in kinds), str)
            value: Any
            if kind is bool:
                value = self.switch(name) if self.has(name) else None
            elif (value := self.text(name)) is not None and kind is not str and not UNSET.fullmatch(value):
                value = self._parse(name, value, kind)
            if value is not None or default is not None:
                self.overrides[key] = default if value is None else value

    def set_entries(self, name: str, key: str, entries: Mapping[str, Any]) -> None:
        """Sets the entries of a dictionary key, which came from the flag `name`."""
        for entry, value in entries.items():
            parts = value if isinstance(value, list) else [value]
            if all(map(str.isidentifier, str(entry).split("."))) and not any(isinstance(x, dict | list) for x in parts):
                self.overrides[f"{key}.{entry}"] = value
            else:
                self.refuse(name, "has an entry that an override cannot hold. Use plain names and values")

    def set_model(self, name: str) -> None:
        """Sets the model's path from a flag, and selects the matching `model=` preset if there is one.

        A preset holds the model's dimensions, so the plan needs none of the model's files.
        """
        if path := self.text(name):
            for file in sorted(Path(conf.__file__).parent.glob("model/*.yaml")):
                if Path(path).name not in (text := file.read_text(encoding="utf-8")):
                    continue
                if Path(yaml.safe_load(text)["actor_rollout_ref"]["model"]["path"]).name == Path(path).name:
                    self.overrides["model"] = file.stem
            self.overrides[f"{MODEL}.path"] = path

    def has(self, name: str) -> bool:
        """Returns whether the script gives a flag, and marks it as handled."""
        self._handled.add(name)
        return name in self.script.flags

    def first(self, *names: str) -> str:
        """Returns the one of several spellings of a flag that the script gives, or else the first."""
        return next((name for name in names if name in self.script.flags), names[0])

    def note(self, name: str, remark: str) -> None:
        """Adds a note about a flag, if the script gives it. `remark` continues a sentence that starts with the flag."""
        if flag := self._take(name):
            self.notes.append(f"{flag} {remark}.")

    def refuse(self, name: str, remark: str) -> None:
        """Records a problem with a flag. `remark` continues a sentence that starts with the flag."""
        self.problems.append(f"{self._take(name) or f'The default of {self._spell(name)}'} {remark}.")

    def drop(self, reasons: Mapping[str, str]) -> None:
        """Notes why flags are dropped, unless they were handled already. The keys are as in `Rules`."""
        for names, reason in reasons.items():
            flags = [str(self._take(name)) for name in self._unhandled(names)]
            if len(flags) > _NOTES_APART:
                self.notes.append(f"{', '.join(flags)} are dropped: {reason}.")
            else:
                self.notes += [f"{flag} is dropped: {reason}." for flag in flags]

    def drop_if_computed(self, names: str) -> None:
        """Removes those of these tuning flags whose value the file does not give, so that they stop nothing."""
        for name in self._unhandled(names):
            if any(COMPUTED in value or UNSET.search(value) for value in self.script.flags[name].values):
                self.note(name, "is dropped: only a running shell could give its value, and training is the same")
                del self.script.flags[name]

    def apply(self, *rules: Rules) -> None:
        """Refuses or drops the flags that are not handled yet. A refusal wins over a wider pattern that would drop."""
        for names, allowed in (entry for own in rules for entry in own.fixed.items()):
            for name in self._unhandled(names):
                if self._value_is(name, allowed.split()):
                    self.note(name, "is dropped: it is always so here")
                else:
                    self.refuse(name, f"can be carried over only as {' or '.join(allowed.split())}")
        for names, reason in (entry for own in rules for entry in own.refused.items()):
            for name in self._unhandled(names):
                if self._value_is(name, _OFF):
                    self.note(name, "is dropped: it is off")
                else:
                    self.refuse(name, f"cannot be carried over: {reason}")
        for own in rules:
            self.drop(own.dropped)

    def finish(self) -> list[str]:
        """Returns the overrides as `key=value` arguments, or raises ConfigError with all problems.

        A flag that nothing has handled is a problem, since it may change what is trained.
        """
        flags = self.script.flags
        if all(name.startswith("$") for name in self._handled & flags.keys()):
            raise ConfigError("None of the file's flags is this tool's. Name the tool that it was written for.")
        absent = [self._spell(name) for name in sorted(self._handled - flags.keys()) if not name.startswith("$")]
        for name in self._unhandled("*"):
            if not name.startswith("$"):
                hint = suggest(flags[name].name, absent) or " Remove it if it does not change what is trained."
                self.problems.append(f"{flags[name]} is unknown, or does not apply to this job.{hint}")
            elif name not in self.script.expanded:
                self.notes.append(f"{flags[name]} is not carried over. Export it if the job needs it.")
        for key, value in self.overrides.items():
            rule = key in _FIELDS and not UNSET.search(_as_text(value)) and _FIELDS[key].metadata["rule"]
            if rule and (unmet := rule.unmet_by(value)):
                self.problems.append(f"The file's value for {key} is not allowed. Make it {unmet}.")
        if problems := list(dict.fromkeys(self.problems)):
            heading = [f"The job has {len(problems)} problems."] if len(problems) > 1 else []
            raise ConfigError("\n- ".join([*heading, *problems]))
        rewards = [] if self.overrides.get("algorithm") == "sft" else ["reward.functions"]
        for key in (f"{MODEL}.path", "data.train_files", "data.train_batch_size", *rewards):
            if key not in self.overrides:
                self.notes.append(f"Nothing in the file gives {key}. Set it, or LookOnce's default applies.")
        for name in dict.fromkeys(UNSET.findall(" ".join(map(_as_text, self.overrides.values())))):
            self.notes.append(f"${name} has no value in the file. Export it: the overrides read it when they are used.")
        return [f"{key}={format_value(value)}" for key, value in self.overrides.items()]

    def _take(self, name: str) -> Flag | None:
        return self.script.flags[name] if self.has(name) else None

    def _unhandled(self, patterns: str) -> list[str]:
        exact = set(patterns.split())
        wild = [pattern for pattern in exact if "*" in pattern]
        names = (name for name in self.script.flags if name not in self._handled)
        return [name for name in names if name in exact or any(fnmatchcase(name, pattern) for pattern in wild)]

    def _spell(self, name: str) -> str:
        """Returns a flag's name as the script would write it."""
        if "." in name or name.startswith("$"):
            return name
        has_underscores = any(flag.name.startswith("--") and "_" in flag.name for flag in self.script.flags.values())
        return "--" + (name.replace("-", "_") if has_underscores else name)

    def _value_is(self, name: str, allowed: list[str] | tuple[str, ...]) -> bool:
        typed = " ".join(self.script.flags[name].values).lower() or "true"
        return typed in allowed or _as_number(typed) in [n for text in allowed if not math.isnan(n := _as_number(text))]

    def _parse(self, name: str, text: str, kind: type) -> Any:
        """Converts one of a flag's values to `kind`, int or float. Returns None if it is no such number."""
        number = _as_number(text)
        if not math.isfinite(number) or kind(number) != number:
            return self._bad(name, f"must be a {'whole ' * (kind is int)}number. Correct it", None)
        return kind(number)

    def _bad(self, name: str, remark: str, default: T) -> T:
        self.refuse(name, remark)
        self.has_bad_value = True
        return default


def _as_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _as_text(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
