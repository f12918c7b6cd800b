"""Rewrites one `key=value` argument so that Hydra reads it as the user meant it."""

import copy
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import conf
from conf.algorithm_schema import Threshold
from conf.aliases import ALIASES
from conf.build import SCHEMA
from conf.errors import ConfigError
from conf.interpolation import escape_in_prose
from conf.schema import Config
from conf.setting import walk
from conf.thresholds import refuse_misread_argument

GROUPS = sorted({file.parent.name for file in Path(conf.__file__).parent.glob("*/*.yaml")} | {"recipe"})
_RULES = {key: member.metadata["rule"] for key, _, member in walk(Config())}
_TYPES = {key: member.type for key, _, member in walk(Config())}
_SECTIONS = {key[: dot.start()] for key in _TYPES for dot in re.finditer(r"\.", key)}
_TEXT_TYPES = (str, str | None, list[str], Any, Threshold)
_TEACHER_TEXT = re.compile(r"distillation\.teacher_models\.[^.]+\.(key|model_path)")
# Matches a value that is already in Hydra's syntax: quoted text, or a sweep function.
_HYDRA_SYNTAX = re.compile(r"""\[?\s*['"]|(choice|range|sort|shuffle)\(.*\)$""")


def prepare_override(key: str, value: str, *, sweeping: bool, groups: list[str]) -> str:
    """Returns `key=value` as a Hydra override, with aliases resolved and text quoted.

    `key` comes without Hydra's `+` prefix, because the schema decides whether a key is new.
    """
    key = canonical(key)
    value = escape_in_prose(key, value)
    if key.split(".")[0].split("/")[0] == "hydra":
        return f"{key}={value}"
    if ".runtime_env.env_vars." in key and not _HYDRA_SYNTAX.match(value):
        return f"++{key}={_quoted(value)}"
    if _TEACHER_TEXT.fullmatch(key) and not (_HYDRA_SYNTAX.match(value) or sweeping):
        return f"++{key}={_as_text(value, str)}"
    if any(key.startswith(f"{known}.") and get_origin(kind) is dict for known, kind in _TYPES.items()):
        is_text = (r"\${" in value and not value.startswith(("'", '"', "[", "{"))) or not _parses_unquoted(
            value, sweeping
        )
        return f"++{key}={_quoted(value) if is_text else value}"
    if key not in _TYPES and key not in _SECTIONS:
        raise unknown_key(key, groups)
    kind = _TYPES.get(key)
    if get_origin(kind) is dict:
        return f"++{key}={value}"
    if kind not in _TEXT_TYPES or _HYDRA_SYNTAX.match(value) or (kind is Any and value.startswith("{")):
        refuse_misread_argument(f"{key}={value}")
        # `++` lets a dictionary take the place of a list.
        return f"{'++' if kind is Any else ''}{key}={value}"
    # A comma outside brackets separates the values of a sweep.
    choices = re.split(r",(?![^\[]*\])", value) if sweeping else [value]
    return f"{key}=" + ",".join(_as_text(choice, kind) for choice in choices)


def is_flag(word: str) -> bool:
    """Returns whether an argument is anything but `key=value`: a flag, a flag's value or a deletion."""
    return word.startswith(("-", "~")) or "=" not in word


def is_setting(key: str) -> bool:
    return key in _TYPES


def refuses_null(key: str) -> bool:
    return key in _TYPES and _TYPES[key] is not Any and type(None) not in get_args(_TYPES[key])


def read_value(text: str) -> Any:
    """Returns a value as Hydra reads it, or the text itself if that is not one value."""
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return text
    return text if override.is_sweep_override() else override.value()


def bad_arguments(arguments: list[str]) -> Iterator[str]:
    """Yields a message for each `key=value` that is wrong in itself. Hydra would stop at the first."""
    scratch = copy.deepcopy(SCHEMA)
    for key, _, text in (word.partition("=") for word in arguments if not is_flag(word)):
        if key in GROUPS:
            continue
        try:
            prepared = prepare_override(key, text, sweeping=True, groups=GROUPS)
            override = OverridesParser.create().parse_override(prepared)
            if key not in _TYPES or override.is_sweep_override() or "${" in text or get_origin(_TYPES[key]) is dict:
                continue
            OmegaConf.update(scratch, key, override.value(), merge=False)
            value = OmegaConf.select(scratch, key)
            if expected := _RULES[key].unmet_by(OmegaConf.to_object(value) if OmegaConf.is_config(value) else value):
                yield f"{key}={text} is not allowed. Make it {expected}."
        except ConfigError as error:
            yield str(error)
        except HydraException:
            yield f"Cannot read the value of {key}. Put it in quotes."
        except OmegaConfBaseException as error:
            yield f"Bad value for {key}: {str(error).splitlines()[0]}. Correct or remove it."


def holds_keys(key: str) -> bool:
    """Returns whether a recipe has more keys under this one: it is a section, a dictionary or Hydra's own."""
    key = canonical(key)
    is_hydras = key in ("defaults", "hydra", "hydra.run", "hydra.sweep", "hydra.job")
    is_one_rewards = key.rpartition(".")[0] in ("reward.kwargs", "reward.routes")
    return is_hydras or is_one_rewards or key in _SECTIONS or get_origin(_TYPES.get(key)) is dict


def unknown_key(key: str, groups: list[str]) -> ConfigError:
    """Returns the error for a key that is not in the schema, with a hint at what the user may have meant."""
    if key in groups:
        return ConfigError(
            f"{key} is a group. In a recipe, choose from it under `defaults:`, as `- override /{key}: NAME`."
        )
    if key in _TYPES:
        return ConfigError(f"In YAML, {key} is written as nested keys, without dots.")
    if ".override_config." in key:
        return ConfigError(f"There is no key {key}. Edit config.json in a copy of the model's folder instead.")
    close = _close_keys(key, groups)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    return ConfigError(f"There is no key {key}.{hint} To list the keys, add --cfg job.")


def _close_keys(key: str, groups: list[str]) -> list[str]:
    """Returns the keys that differ from this one by a missing or a wrong section, or by a slip in spelling.

    Sections and names are compared apart, since a long section that two keys share says nothing about their names.
    """
    if longer := [known for known in _TYPES if known.endswith(f".{key}")]:
        return longer

    def likeness(known: str, part: int) -> float:
        return SequenceMatcher(None, key.rpartition(".")[part], known.rpartition(".")[part]).ratio()

    scores = {known: (likeness(known, 0), name) for known in (*_TYPES, *groups) if (name := likeness(known, 2)) >= 0.75}
    is_specific = "_" in key.rpartition(".")[2]  # A name such as `path` or `enable` is in many sections.
    close = [
        known
        for known, (section, name) in scores.items()
        if (section == 1 and name >= (0.85 if is_specific else 0.75)) or (name == 1 and (section >= 0.9 or is_specific))
    ]
    return sorted(close, key=lambda known: -sum(scores[known]))[:1]


def _parses_unquoted(value: str, sweeping: bool) -> bool:
    """Returns whether Hydra can parse the value unquoted.

    A free-form keyword has no declared type, so its value is a number or a list if it parses as one, and otherwise
    text.
    """
    try:
        return not OverridesParser.create().parse_override(f"key={value}").is_sweep_override() or sweeping
    except HydraException:
        return False


def canonical(key: str) -> str:
    """Returns the key with any alias replaced by the real name."""
    for alias, target in ALIASES.items():
        if key == alias or key.startswith(f"{alias}."):
            key = target + key.removeprefix(alias)
    return key


def _as_text(value: str, kind: Any) -> str:
    """Quotes a value, or each item of a list, so that `#`, spaces and non-Latin letters parse and `007` stays `007`."""
    if value == "null" or (kind == Threshold and re.fullmatch(r"[\d.eE+-]+", value)):
        return value
    if kind in (list[str], Any) and value.startswith("[") and value.endswith("]"):
        return "[" + ",".join(_quoted(item.strip()) for item in value[1:-1].split(",") if item.strip()) + "]"
    return f"[{_quoted(value)}]" if kind == list[str] else _quoted(value)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
