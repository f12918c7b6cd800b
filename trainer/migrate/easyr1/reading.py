"""Merges EasyR1's YAML file and its dotted overrides as EasyR1 does, and presents the keys as flags."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from conf.errors import ConfigError
from trainer.migrate.migration import Migration
from trainer.migrate.script import Choices, Flag, Script, read_script
from trainer.migrate.shell import COMPUTED, LOOKUP, UNSET

_PROGRAM = r"verl\.trainer\.main|(.*/)?trainer/main\.py"
_SECTION = re.compile(r"""(?m)^[ \t{]*["']?(data|algorithm|worker|trainer)["']?[ \t]*:""")
_REFERENCE = re.compile(r"\$\{(oc\.env:\w+|[\w.]+)\}")
_TEXT_KEYS = ("data.format_prompt", "data.system_prompt", "data.override_chat_template")
_YAML_ERRORS = (yaml.YAMLError, OmegaConfBaseException, RecursionError, AssertionError, ValueError)


def read_job(text: str, file: Path, choices: Choices) -> tuple[Migration, dict[str, Any]]:
    """Returns a migration whose flags are the job's dotted keys, and those keys' values with their types."""
    is_config = file.suffix.lower() in (".yaml", ".yml") or (_SECTION.search(text) and not re.search(_PROGRAM, text))
    script = Script({}) if is_config else read_script(text, _PROGRAM, choices, is_dotted=True)
    job = Migration(script, file.parent)
    name = file.name if is_config else Path(job.text("config") or "").name
    config = text if is_config else job.file_text("config")
    if job.problems:
        raise ConfigError(job.problems[0])
    values = {} if config is None else dict(_flatten(_load(config, name)))
    places = dict.fromkeys(values, name)
    for key in [key for key in script.flags if not key.startswith("$")]:
        flag = script.flags.pop(key)
        if key == "config":
            continue
        if len(flag.values) > 1 and not all(map(UNSET.fullmatch, flag.values[1:])):
            job.problems.append(f"{flag} is followed by a word that is no `section.key=value`. Quote it, or remove it.")
        own = dict(_flatten(_typed(key, flag.values[0]), key))
        if own.get(key, {}) is None:  # Null replaces a whole section, where a dictionary is merged into it.
            values = {known: value for known, value in values.items() if not known.startswith(f"{key}.")}
        values |= own
        places |= dict.fromkeys(own, flag.place)
    values = {key: _resolve(value, values) for key, value in values.items()}
    for key, value in values.items():
        if value is None:
            continue
        items = value if isinstance(value, list) else [value]
        script.flags[key] = Flag(key, places[key], [str(item) for item in items])
    return job, values


def _load(text: str, name: str) -> Any:
    try:
        config = OmegaConf.to_container(OmegaConf.create(text))
    except _YAML_ERRORS as error:
        # The error's own text quotes the file, which may hold a credential.
        line = f", at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise ConfigError(f"{name} is not a valid YAML config{line}. Correct it.") from None
    if not (isinstance(config, dict) and any(isinstance(section, dict) for section in config.values())):
        raise ConfigError(f"{name} has none of EasyR1's sections, such as `data:` and `worker:`. Name its config.")
    return config


def _typed(key: str, text: str) -> Any:
    """Reads an override's value as YAML. Text that is no YAML, or that holds the shell's markers, stays text."""
    if COMPUTED in text or (key in _TEXT_KEYS and text != "null"):
        return text
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index, call-overload]
    except _YAML_ERRORS:
        return text


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield key, value
        return
    for name, inner in value.items():
        yield from _flatten(inner, f"{key}.{name}" if key else str(name))


def _resolve(value: Any, values: dict[str, Any], depth: int = 0) -> Any:
    """Replaces OmegaConf's references to other keys. One to the environment is read when the overrides are used."""

    def target(reference: re.Match[str]) -> Any:
        if reference[1].startswith("oc.env:"):
            return LOOKUP.format(reference[1])
        if values.get(reference[1]) is None or depth > 10:
            raise ConfigError(f"The config refers to {reference[1]}, which has no value in it. Write the value out.")
        return _resolve(values[reference[1]], values, depth + 1)

    if isinstance(value, list):
        return [_resolve(item, values, depth) for item in value]
    if not isinstance(value, str):
        return value
    if whole := _REFERENCE.fullmatch(value):
        return target(whole)
    return _REFERENCE.sub(lambda reference: str(target(reference)), value)
