"""The state and the flag readers that the slime and ms-swift converters have in common."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from hydra.core.override_parser.types import Quote, QuotedString

import conf
from conf.errors import ConfigError, suggest
from conf.interpolation import escape
from conf.saved import replace_login
from conf.schema import Config
from conf.setting import walk
from trainer.migrate.script import Flag, Script
from trainer.migrate.shell import COMPUTED, LOOKUP, UNSET

MODEL, ACTOR, REF, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "ref", "rollout"))
OPTIM, FSDP, VALIDATION = f"{ACTOR}.optim", f"{ACTOR}.fsdp_config", f"{ROLLOUT}.val_kwargs"
NO_LIMIT = 4096  # The length limit in tokens where the other tool has none and LookOnce needs one.

_FIELDS = {key: member for key, _, member in walk(Config())}
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
# `#100` is a number of rows, where `#token=...` is a credential.
_URL_QUERY = re.compile(r"(://[^?#\s]*)(?:\?\S*|#(?!\d+$)\S*)")

T = TypeVar("T")


class Migration:
    """Reads a script's flags, and collects the overrides and notes that they translate to.

    A method that is given a flag's name marks the flag as handled. `finish` reports the flags that were not.
    """

    def __init__(self, script: Script) -> None:
        self.script = script
        self.notes = list(script.notes)
        self.overrides: dict[str, Any] = {}
        self._handled: set[str] = set()

    def texts(self, name: str) -> list[str]:
        """Returns a flag's values, or an empty list if it is absent. URLs lose their login and query."""
        if not (flag := self._take(name)):
            return []
        if not flag.values:
            raise ConfigError(f"{flag} has no value. Give it one.")
        if any(COMPUTED in value for value in flag.values):
            raise ConfigError(f"{flag} has a value that only a running shell could give. Write the value out.")
        if any("\n" in value for value in flag.values):
            raise ConfigError(f"{flag} has a line break, which an override cannot hold. Put a prompt in a .txt file.")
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
            raise ConfigError(
                f"{self.script.flags[name]} takes one value, and has {len(values)}. Quote it, or remove some."
            )
        return values[0] if values else None

    def switch(self, name: str, default: bool = False) -> bool:
        """Returns a boolean flag's value. A flag that is given without a value is true."""
        if (flag := self._take(name)) and flag.values and not all(map(UNSET.fullmatch, flag.values)):
            return self.choice(name, _BOOLEANS, "")
        if flag and flag.values:
            self.note(name, "counts as on: the variable after it is not set in the file")
        return bool(flag) or default

    def choice(self, name: str, meanings: Mapping[str, T], default: str) -> T:
        """Returns the entry of `meanings` for a flag's value, or for `default` if the flag is absent."""
        typed = (self._literal_text(name) or default).lower()
        if typed not in meanings:
            raise ConfigError(f"{self.script.flags[name]} can be carried over only as one of: {', '.join(meanings)}.")
        return meanings[typed]

    def number(self, name: str, default: float) -> float:
        """Returns a flag's value as a finite number, or `default` if it is absent."""
        text = self._literal_text(name)
        return default if text is None else self.parse_number(name, text, float)

    def count(self, name: str, default: int) -> int:
        """Returns a flag's value as a positive integer, or `default` if it is absent."""
        text = self._literal_text(name)
        if text is not None and self.parse_number(name, text, int) < 1:
            raise ConfigError(f"{self.script.flags[name]} must be at least 1. Correct it.")
        return default if text is None else self.parse_number(name, text, int)

    def parse_number(self, name: str, text: str, kind: type) -> Any:
        """Converts one of a flag's values to `kind`, int or float, or raises ConfigError."""
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or kind(number) != number:
            raise ConfigError(f"{self.script.flags[name]} must be a {'whole ' * (kind is int)}number. Correct it.")
        return kind(number)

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
                value = self.parse_number(name, value, kind)
            if value is not None or default is not None:
                self.overrides[key] = default if value is None else value

    def set_model(self, name: str) -> None:
        """Sets the model's path from a flag, and selects the matching `model=` preset if there is one.

        A preset holds the model's dimensions, so the plan needs none of the model's files.
        """
        if path := self.text(name):
            for file in sorted(Path(conf.__file__).parent.glob("model/*.yaml")):
                known = yaml.safe_load(file.read_bytes())["actor_rollout_ref"]["model"]["path"]
                if Path(known).name == Path(path).name:
                    self.overrides["model"] = file.stem
            self.overrides[f"{MODEL}.path"] = path

    def has(self, name: str) -> bool:
        """Returns whether the script gives a flag, and marks it as handled."""
        self._handled.add(name)
        return name in self.script.flags

    def note(self, name: str, remark: str) -> None:
        """Adds a note about a flag, if the script gives it. `remark` continues a sentence that starts with the flag."""
        if flag := self._take(name):
            self.notes.append(f"{flag} {remark}.")

    def drop(self, reasons: Mapping[str, str]) -> None:
        """Notes why flags are dropped, unless they were handled already.

        Each key of `reasons` is a list of flag names, separated by spaces.
        """
        for names, reason in reasons.items():
            for name in names.split():
                if name not in self._handled:
                    self.note(name, f"is dropped: {reason}")

    def finish(self) -> list[str]:
        """Adds notes on unhandled flags and missing values, and returns the overrides as `key=value` arguments."""
        flags = self.script.flags
        if not any(flags[name].name.startswith("--") for name in self._handled & flags.keys()):
            raise ConfigError("None of the file's flags is this tool's. Name the tool that it was written for.")
        for name, flag in flags.items():
            if name in self._handled or name in self.script.expanded:
                continue
            if flag.name.startswith("--"):
                hint = suggest(flag.name, (f"--{absent}" for absent in sorted(self._handled - flags.keys())))
                self.notes.append(f"{flag} is unknown, or does not apply to this job, and is dropped.{hint}")
            else:
                self.notes.append(f"{flag} is not carried over. Export it if the job needs it.")
        rewards = [] if self.overrides.get("algorithm") == "sft" else ["reward.functions"]
        for key in (f"{MODEL}.path", "data.train_files", "data.train_batch_size", *rewards):
            if key not in self.overrides:
                self.notes.append(f"Nothing in the file gives {key}. Set it, or LookOnce's default applies.")
        lines = [f"{key}={_format_value(_validate(key, value))}" for key, value in self.overrides.items()]
        for name in dict.fromkeys(UNSET.findall(" ".join(map(_as_text, self.overrides.values())))):
            self.notes.append(f"${name} has no value in the file. Export it: the overrides read it when they are used.")
        return lines

    def _take(self, name: str) -> Flag | None:
        return self.script.flags[name] if self.has(name) else None

    def _literal_text(self, name: str) -> str | None:
        """Returns a flag's value, and raises ConfigError if it depends on a variable that the file does not set.

        Other values are computed from this one, so it cannot be left to an environment lookup at launch.
        """
        text = self.text(name)
        if text and (unset := UNSET.search(text)):
            raise ConfigError(f"{self.script.flags[name]} needs ${unset[1]}. Give it a plain value in the file.")
        return text


def _as_text(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _validate(key: str, value: Any) -> Any:
    """Returns the value, or raises ConfigError if the key's rule forbids it. Environment lookups are not checked."""
    if key in _FIELDS and not UNSET.search(_as_text(value)) and (rule := _FIELDS[key].metadata["rule"].unmet_by(value)):
        raise ConfigError(f"The file's value for {key} is not allowed. Make it {rule}.")
    return value


def _escape_interpolations(text: str) -> str:
    """Escapes the user's `${` for OmegaConf, and turns LOOKUP markers into interpolations.

    Backslashes before a `${` are doubled, because OmegaConf halves them.
    """
    return re.sub(r"(\\*)" + LOOKUP.format("(.*?)"), r"\1\1${\2}", escape(text))


def _format_value(value: Any) -> str:
    """Formats a value in Hydra's override syntax.

    A list's items are either all quoted or all unquoted, because the trainer's command line accepts no mixture.
    """
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, str) and not re.fullmatch(r"(?!null$)[\w./-]+", item, re.ASCII) for item in items):
        items = [QuotedString(_escape_interpolations(item), Quote.single).with_quotes() for item in items]
    return f"[{','.join(map(str, items))}]" if isinstance(value, list) else str(items[0])
