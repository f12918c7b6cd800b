"""The HTTP client of the rewards that ask a server. OpenAI's library does the retries, and honours `Retry-After`."""

import urllib.parse
from typing import Any

import openai

from conf.errors import ConfigError
from conf.setting import HIDDEN
from workers.reward.messages import RewardResult
from workers.user_code import describe_error

_NO_KEY = "no-key"  # The library demands a key, and a server that needs none ignores it.
_SHORTEST_REAL_KEY = 6  # A shorter one, such as EMPTY, is a placeholder and may be an ordinary word.


def client_options(url: str, url_key: str, api_key: str, retries: int, timeout_s: float | None) -> dict[str, Any]:
    """Returns the keywords for an OpenAI client. `url_key` is the URL's config key, for error messages."""
    parts = urllib.parse.urlsplit(str(url))
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ConfigError(f"{url_key} must be a URL that starts with http:// or https://.")
    return {"base_url": url, "api_key": api_key or _NO_KEY, "max_retries": retries, "timeout": timeout_s}


def check_count(value: Any, key: str, at_least: int) -> None:
    """Refuses a keyword's value unless it is a whole number of at least `at_least`."""
    if not isinstance(value, int) or value < at_least:
        raise ConfigError(f"{key}={value} is not allowed. Make it a whole number of at least {at_least}.")


def without_key(text: str, api_key: str) -> str:
    """Hides the key, which a server may quote in its reply."""
    return text.replace(api_key, HIDDEN) if len(api_key) >= _SHORTEST_REAL_KEY else text


def request_failure(error: openai.OpenAIError, retries: int, api_key: str = "") -> RewardResult:
    """Returns the result of a request that has failed for good."""
    error.args = (without_key(str(error), api_key),)  # Hidden before the message is cut, which could split the key.
    cause = f" ({without_key(describe_error(error.__cause__), api_key)})" if error.__cause__ else ""
    status = error.status_code if isinstance(error, openai.APIStatusError) else None
    was_retried = retries > 0 and (status is None or status in (408, 409, 429) or status >= 500)
    kind = "timeout" if isinstance(error, openai.APITimeoutError) else "exception"
    return RewardResult(failure=kind, message=describe_error(error) + cause, events={"retried": was_retried})
