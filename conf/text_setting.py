"""Reads a setting that is either text or the path of a file that holds the text."""

import os
import re
from pathlib import Path

from conf.errors import ConfigError, ResourceUnavailable
from conf.text_files import decode

_TEXT_FILE_SUFFIX = re.compile(r"\.(te?xt|md|markdown|rst|jinja2?|j2|json|ya?ml|prompt|tm?pl|template)$", re.IGNORECASE)
_ONE_WORD = re.compile(r"[\w.~/\\:@+=-]+")
# `/no_think` is a prompt, so an absolute path needs a second slash.
_PATH_START = re.compile(r"(\.\.?|~|/[\w.-]+)/|[A-Za-z]:\\")


def text_or_file(value: str, key: str) -> str:
    """Returns the content of the file that `value` names, or `value` itself if it is text.

    A value that is written like a path but names no file is refused, so that a misspelt path is not used as the text.
    `key` is the setting's name, for error messages.
    """
    path = os.path.expanduser(value)
    if not os.path.isfile(path) and not _is_written_like_a_path(value):
        return value
    try:
        text = decode(Path(path).read_bytes())
    except (OSError, UnicodeError) as error:
        kind = ResourceUnavailable if isinstance(error, FileNotFoundError) else ConfigError
        raise kind(f"Cannot read {key}={value}: {error}. Name a UTF-8 file, or give the text.") from None
    if "\0" in text or not text.strip():
        raise ConfigError(f"{key}={value} is empty or is not UTF-8 text. Name a UTF-8 file, or give the text.")
    return text


def _is_written_like_a_path(value: str) -> bool:
    has_suffix, starts_like_path = bool(_TEXT_FILE_SUFFIX.search(value)), bool(_PATH_START.match(value))
    if _ONE_WORD.fullmatch(value):
        return has_suffix or starts_like_path
    # A sentence may end in a file's name, so a value with spaces must also start with a folder.
    return has_suffix and "\n" not in value and (starts_like_path or os.path.isdir(os.path.dirname(value)))
