"""Writes overrides as the arguments of `trainer.main_ppo`, each on one line."""

import re
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from conf.interpolation import escape
from trainer.migrate.shell import LOOKUP

# Hydra's quoted text has no escape for a line break. Its `now` resolver is strftime, whose `%n` gives one.
_LINE_BREAK = LOOKUP.format("now:%n")


def format_value(value: Any) -> str:
    """Formats a value in Hydra's override syntax.

    A list's items are either all quoted or all unquoted, because the trainer's command line accepts no mixture.
    """
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, str) and not _is_plain(item) for item in items):
        items = [QuotedString(_interpolate(str(item)), Quote.single).with_quotes() for item in items]
    return f"[{','.join(map(str, items))}]" if isinstance(value, list) else str(items[0])


def _is_plain(text: str) -> bool:
    """Returns whether text needs no quotes. Hydra would read `007` or `true` as a number or a boolean."""
    is_other_type = re.fullmatch(r"null|true|false|nan|-?inf|[\d_.e-]+", text, re.IGNORECASE)
    return bool(re.fullmatch(r"[\w./-]+", text, re.ASCII)) and not is_other_type


def _interpolate(text: str) -> str:
    """Escapes the user's `${` for OmegaConf, and turns LOOKUP markers and line breaks into interpolations.

    Backslashes before a `${` are doubled, because OmegaConf halves them.
    """
    return re.sub(r"(\\*)" + LOOKUP.format("(.*?)"), r"\1\1${\2}", escape(text).replace("\n", _LINE_BREAK))
