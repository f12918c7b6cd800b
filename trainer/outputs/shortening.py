"""Bounds the length of a text that is stored or shown."""


def shortened(text: str, limit: int) -> str:
    """Cuts the middle out of a text that is well over `limit` characters.

    The end is kept, because a response has its answer there and a path its file name.
    """
    if len(text) <= limit + 40:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} characters left out] {text[-limit // 2 :]}"
