"""Reads text and JSON files that a person may have saved again, with a byte-order mark or Windows line ends."""

import json
from pathlib import Path
from typing import Any

from conf.errors import ConfigError


def decode(data: bytes, errors: str = "strict") -> str:
    """Decodes bytes as `json.loads` does, and makes every line end a line feed."""
    return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n").replace("\r", "\n")


def read_text(file: Path) -> str:
    """Returns a file's text, or raises a ConfigError that names the file."""
    try:
        return decode(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError as error:
        raise ConfigError(f"Cannot read {file}: {error}. Save it as UTF-8.") from None


def read_json(file: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or raises a ConfigError that names the file."""
    try:
        values = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read {file}: {error}. Make it valid JSON, or copy it again.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"Cannot read {file}: it is not a JSON object. Copy it again.")
    return values
