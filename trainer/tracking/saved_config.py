"""The config as run folders and checkpoints keep it: resolved, and without secrets."""

import re
from dataclasses import asdict
from typing import Any

from conf.schema import Config
from conf.setting import HIDDEN

_SECRET_NAME = re.compile(
    r"(^|[_-])((api|access|secret|private)_?key|^key|token|secret|password|passwd|credentials?|auth\w*)$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


def saved_config(config: Config) -> dict[str, Any]:
    values, ray_init = asdict(config), config.ray_kwargs.ray_init
    if ray_init.env_vars:  # As text, or a secret of digits would pass for a number.
        values["ray_kwargs"]["ray_init"]["runtime_env"]["env_vars"] = ray_init.env_vars
    return _without_secrets(values)


def _without_secrets(value: Any, is_users_own: bool = False) -> Any:
    """Only free-form keywords can hold a secret; the schema's own `*_key` settings name columns."""
    if isinstance(value, dict):
        return {
            key: HIDDEN
            if is_users_own and isinstance(item, str) and _SECRET_NAME.search(str(key))
            else _without_secrets(item, is_users_own or key in ("reward_kwargs", "kwargs", "runtime_env"))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item, is_users_own) for item in value]
    # The text is already resolved, so a `${` that is left in it must not be resolved again on loading.
    return _URL_LOGIN.sub(f"{HIDDEN}@", value).replace("${", r"\${") if isinstance(value, str) else value
