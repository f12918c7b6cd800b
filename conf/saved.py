"""Converts the config to the form that run folders, checkpoints and trackers keep: resolved, and without secrets."""

import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from conf import interpolation
from conf.schema import Config
from conf.setting import HIDDEN

OUTPUT_FOLDERS = ("trainer.default_local_dir", "trainer.rollout_data_dir", "trainer.validation_data_dir")
SECRET_NAME = re.compile(
    r"((api|access|secret|private|wandb)_?key|token|secret|password|passwd|credentials?)$", re.IGNORECASE
)
# This wider pattern is for keyword arguments and environment variables. It does not suit a training script, in which
# a name such as `LABEL_KEY` stands for a column.
_LIKELY_SECRET_NAME = re.compile(rf"{SECRET_NAME.pattern}|(^|[_-])(^key|(?-i:KEY)|auth\w*)$", re.IGNORECASE)
# Matches `user:password@` in a URL. A password may hold a slash, unlike a port.
_URL_LOGIN = re.compile(r"(?<=://)(?:[^/\s:]*:(?!\d+/)\S*@|[^/\s]*@)")
# Without a scheme, a login looks like the name `lr:1e-6@a100`. So it counts only where an address is expected.
_BARE_LOGIN = re.compile(r"^[^/\s:]+:[^/\s]*@")
_ADDRESS_NAME = re.compile(
    r"(host|ur[li]|addr|address|endpoint|proxy|server|api_base)(e?s)?$|env_vars\.", re.IGNORECASE
)
_ADDRESS = re.compile(r"([^/\s]*@)?(localhost|[\w.-]+\.[a-z]{2,}|(\d+\.){3}\d+|[\w.-]+(?=:\d))(:\d+)?([/?#]\S*)?")
_URL_TOKEN = re.compile(r"([?&#][\w-]*(?:key|token|secret|password|sig|signature|credential)=)[^&#\s]+", re.IGNORECASE)
_FREE_FORM = ("reward_kwargs", "kwargs", "engine_kwargs", "runtime_env")


def saved_config(config: Config) -> dict[str, Any]:
    """Returns the config without secrets, as a dictionary that can be saved and loaded again."""
    # The text is already resolved, so a `${` that is left in it must not be resolved again on loading.
    return _without_secrets(_with_text_variables(asdict(config)), interpolation.escape)


def shown_config(config: Config) -> dict[str, Any]:
    """Returns the config without secrets, for people and trackers. It is not escaped for loading again."""
    return without_secrets(asdict(config))


def without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    """Hides the secrets in a whole config that is given as nested dictionaries."""
    return _without_secrets(_with_text_variables(values), str)


def flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf of a nested dictionary as a dotted key and its value."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    """Returns the keys whose values differ among flattened configs. A missing key counts as null."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs[1:])]


def hide_secrets(environment: dict[str, str], text: str) -> str:
    """Returns `text` with the environment's secrets and any URL credentials hidden.

    A library's error message may quote the API key that it was given.
    """
    for name, value in environment.items():
        if _LIKELY_SECRET_NAME.search(name) and len(value.strip()) >= 6:  # A shorter value is a flag.
            text = text.replace(value.strip(), HIDDEN)
    return _without_url_credentials(text, is_address=True)


def replace_login(text: str, name: str, replacement: str) -> str:
    """Replaces the `user:password@` of each URL in `text`, which is the value of the key or flag `name`."""
    return _replace_login(text, replacement, _is_address(text, name, is_free_form=True))


def _with_text_variables(values: dict[str, Any]) -> dict[str, Any]:
    """Turns the workers' environment variables into strings, as only those are hidden, and hides the judge's key."""
    leaves, section = dict(flat(values)), "ray_kwargs.ray_init.runtime_env.env_vars."
    if any(key.startswith(section) for key in leaves):
        judges = leaves.get("reward.kwargs.judge.api_key_env")
        variables = values["ray_kwargs"]["ray_init"]["runtime_env"]["env_vars"]
        variables.update({name: HIDDEN if name == judges else str(value) for name, value in variables.items()})
    return values


def _without_secrets(value: Any, escape: Callable[[str], str], name: str = "") -> Any:
    """Returns `value` with its secrets hidden and `escape` applied to each string. `name` is its dotted key.

    Key names mark a secret only inside free-form sections, since the schema's `*_key` settings name columns.
    """
    is_free_form = any(part in _FREE_FORM for part in name.split("."))
    if isinstance(value, dict):
        return {
            key: HIDDEN
            if is_free_form and isinstance(item, str) and _LIKELY_SECRET_NAME.search(str(key))
            else _without_secrets(item, escape, f"{name}.{key}")
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item, escape, name) for item in value]
    if not isinstance(value, str):
        return value
    return escape(_without_url_credentials(value, _is_address(value, name, is_free_form)))


def _is_address(text: str, name: str, is_free_form: bool) -> bool:
    """Returns whether a value is an address, by its key's name or, if the schema does not know the key, by its form."""
    return bool(_ADDRESS_NAME.search(name) or (is_free_form and _ADDRESS.fullmatch(text)))


def _without_url_credentials(text: str, is_address: bool) -> str:
    text = _replace_login(text, f"{HIDDEN}@", is_address)
    return _URL_TOKEN.sub(rf"\1{HIDDEN}", text) if is_address or "/" in text else text


def _replace_login(text: str, replacement: str, is_address: bool) -> str:
    text = _URL_LOGIN.sub(replacement, text)
    return _BARE_LOGIN.sub(replacement, text) if is_address else text
