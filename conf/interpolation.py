"""Keeps OmegaConf from taking a `${` in the user's text, as in LaTeX's `${}^{14}C$`, for an interpolation."""

import re
from dataclasses import fields

from omegaconf import OmegaConf

from conf.schema import Config

# These settings are text for a model, or keyword arguments that may be.
_PROSE_KEY = re.compile(r"(_prompt|_template|response_prefix)$|(^|\.)(reward_kwargs|kwargs|\w+_template_kwargs)(\.|$)")
_OPENING = re.compile(r"(?P<backslashes>\\*)\$\{(?=\s*(?P<name>[\w.]*)\s*(?P<colon>:?))")
_KEY = re.compile(rf"({'|'.join(section.name for section in fields(Config))})\.\w|\.+[a-z]")
_HYDRA_RESOLVERS = ("hydra", "now", "python_version")  # Hydra registers these only when it starts.


def escape(text: str) -> str:
    """Escapes every `${`. Backslashes before one are doubled, because OmegaConf halves them."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def escape_in_prose(key: str, value: str) -> str:
    """Escapes each `${` in a prompt or template that is not escaped yet, and names neither a key nor a resolver."""

    def replacement(opening: re.Match[str]) -> str:
        name = opening["name"]
        is_known = (OmegaConf.has_resolver(name) or name in _HYDRA_RESOLVERS) if opening["colon"] else _KEY.match(name)
        return opening[0] if is_known or len(opening["backslashes"]) % 2 else escape(opening[0])

    return _OPENING.sub(replacement, value) if _PROSE_KEY.search(key) else value
