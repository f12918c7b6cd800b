"""Loads a user's estimator or loss, and binds its keyword arguments."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from conf.errors import ConfigError
from workers.user_code import load_import_path


def load_with_kwargs(name: str, key: str, kwargs: Mapping[str, Any] | None, kwargs_key: str) -> Callable[..., Any]:
    """Returns the function of `(inputs, config)` that the config key `key` names, if it can be called with `kwargs`."""
    function = load_import_path(name, key)
    try:
        inspect.signature(function, follow_wrapped=False).bind("inputs", "config", **(kwargs or {}))
    except TypeError as error:
        call = ", ".join(["inputs", "config", *(f"{keyword}=..." for keyword in kwargs or ())])
        raise ConfigError(f"{name} cannot be called with ({call}): {error}. Change it, or {kwargs_key}.") from None
    except ValueError:  # A compiled function may have no signature to check.
        pass
    return functools.partial(function, **kwargs) if kwargs else function
