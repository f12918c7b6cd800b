"""The config as run folders, checkpoints and trackers keep it: resolved, and without secrets."""

import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from conf.schema import Config
from conf.setting import HIDDEN

OUTPUT_FOLDERS = ("trainer.default_local_dir", "trainer.rollout_data_dir", "trainer.validation_data_dir")
SECRET_NAME = re.compile(
    r"((api|access|secret|private|wandb)_?key|token|secret|password|passwd|credentials?)$", re.IGNORECASE
)
# Also these, among keywords and in the environment. In a training script, `LABEL_KEY` names a column.
_LIKELY_SECRET_NAME = re.compile(rf"{SECRET_NAME.pattern}|(^|[_-])(^key|(?-i:KEY)|auth\w*)$", re.IGNORECASE)
# A password may hold a slash, which a port may not. An address may lack its scheme.
URL_LOGIN = re.compile(r"(?<=://)(?:[^/\s:]*:(?!\d+/)\S*@|[^/\s]*@)|^[^/\s:]+:[^/\s]*@")
_URL_TOKEN = re.compile(r"([?&#][\w-]*(?:key|token|secret|password|sig|signature|credential)=)[^&#\s]+", re.IGNORECASE)
_FREE_FORM = ("reward_kwargs", "kwargs", "engine_kwargs", "runtime_env")


def saved_config(config: Config) -> dict[str, Any]:
    # The text is already resolved, so a `${` that is left in it must not be resolved again on loading.
    return _without_secrets(_values(config), lambda text: text.replace("${", r"\${"))


def shown_config(config: Config) -> dict[str, Any]:
    """For people and trackers, who do not load it again."""
    return _without_secrets(_values(config), str)


def flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted key."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    """Of flat configs. A key that one lacks counts as null there."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs[1:])]


def without_secrets_of(environment: dict[str, str], text: str) -> str:
    """For a library's message, which may quote the key that it was given."""
    for name, value in environment.items():
        if _LIKELY_SECRET_NAME.search(name) and len(value.strip()) >= 6:  # Shorter ones are switches.
            text = text.replace(value.strip(), HIDDEN)
    return _without_logins(text)


def _values(config: Config) -> dict[str, Any]:
    values, ray_init = asdict(config), config.ray_kwargs.ray_init
    if ray_init.env_vars:  # As text, or a secret of digits would pass for a number.
        values["ray_kwargs"]["ray_init"]["runtime_env"]["env_vars"] = ray_init.env_vars
    return values


def _without_secrets(value: Any, write: Callable[[str], str], is_users_own: bool = False) -> Any:
    """Only free-form keywords can hold a secret; the schema's own `*_key` settings name columns."""
    if isinstance(value, dict):
        return {
            key: HIDDEN
            if is_users_own and isinstance(item, str) and _LIKELY_SECRET_NAME.search(str(key))
            else _without_secrets(item, write, is_users_own or key in _FREE_FORM)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item, write, is_users_own) for item in value]
    return write(_without_logins(value)) if isinstance(value, str) else value


def _without_logins(text: str) -> str:
    return _URL_TOKEN.sub(rf"\1{HIDDEN}", URL_LOGIN.sub(f"{HIDDEN}@", text))
