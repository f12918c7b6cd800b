"""Adds the user's `engine_kwargs` to the arguments that we give an engine."""

from collections.abc import Collection
from typing import Any

from conf.errors import ConfigError, suggest


def with_user_options(
    engine: str,
    fixed: dict[str, Any],
    defaults: dict[str, Any],
    user_options: dict[str, Any],
    known: Collection[str],
    section: str = "actor_rollout_ref.rollout",
) -> dict[str, Any]:
    """Returns the engine's arguments, without those that its version does not know.

    The user's options override `defaults`, key by key within a dictionary. An unknown one, or one that contradicts
    `fixed`, raises ConfigError.
    """
    options = defaults | fixed
    for name, value in user_options.items():
        key = f"{section}.engine_kwargs.{engine}.{name}"
        if name not in known:
            raise ConfigError(f"{key} is no argument of this {engine}.{suggest(name, known)} Correct or remove it.")
        if name in fixed and value != fixed[name]:
            raise ConfigError(f"{key} must stay {fixed[name]} in this job, which follows from other keys. Remove it.")
        is_nested = isinstance(value, dict) and isinstance(options.get(name), dict)
        options[name] = options[name] | value if is_nested else value
    return {name: value for name, value in options.items() if name in known}
