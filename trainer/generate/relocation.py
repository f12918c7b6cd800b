"""Rewrites a record's relative paths of images and videos, so that they hold beside the output file."""

import base64
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conf.paths import cache_dir
from trainer.data.cells import parse_nested
from trainer.data.errors import BadRow
from trainer.data.media import Locator, Media
from trainer.data.placeholders import IMG_TAG

_REFERENCE_KEYS = ("path", "image", "url", "image_url", "video", "video_url", "frames")


def data_uri(content: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


class Relocator:
    """Changes only the references, and keeps the form of each cell."""

    def __init__(self, locator: Locator, folder: Path) -> None:
        """`locator` finds the input's files, and `folder` is the output's."""
        self.locator, self.folder = locator, os.path.realpath(folder)

    def portable(self, media: Media) -> Media:
        """Returns a file's path from the output's folder, or its bytes if it is only in the cache, as if unzipped."""
        if isinstance(media, bytes):
            return media
        if any(Path(media).is_relative_to(cache_dir() / name) for name in ("data", "downloads")):
            return Path(media).read_bytes()
        folder, name = os.path.split(media)
        return os.path.relpath(os.path.join(os.path.realpath(folder), name), self.folder)

    def media(self, cell: Any) -> Any:
        """Rewrites a cell of an image or video column."""
        if isinstance(cell, list):
            return list(map(self.media, cell))
        if isinstance(cell, dict):
            is_embedded = bool(cell.get("bytes"))  # Its path is then only a name.
            return (
                cell if is_embedded else cell | {key: self.media(cell[key]) for key in _REFERENCE_KEYS if key in cell}
            )
        if not isinstance(cell, str):
            return cell
        return _in_nested_text(cell, self.media) or self._reference(cell)

    def prompt(self, cell: Any, has_img_tags: bool) -> Any:
        """Rewrites the media that a prompt names in its messages' parts, or in `<img>` tags."""

        def inside(value: Any) -> Any:
            return self.prompt(value, has_img_tags)

        if isinstance(cell, list):
            return list(map(inside, cell))
        if isinstance(cell, dict):
            return {key: self.media(own) if key in _REFERENCE_KEYS else inside(own) for key, own in cell.items()}
        if not isinstance(cell, str):
            return cell
        if nested := _in_nested_text(cell, inside):
            return nested
        return IMG_TAG.sub(lambda tag: f"<img>{self._reference(tag[1])}</img>", cell) if has_img_tags else cell

    def _reference(self, text: str) -> str:
        if re.match(r"https?://|data:|(file://)?[/~]", text):
            return text
        try:
            found = self.locator.locate(text)
        except BadRow:  # The row was read, so this is not one of its pictures.
            return text
        moved = text if isinstance(found, bytes) else self.portable(found)
        return moved if isinstance(moved, str) else data_uri(moved)


def _in_nested_text(text: str, rewrite: Callable[[Any], Any]) -> str | None:
    """Rewrites a list or a dictionary that is stored as text. It returns None for any other text."""
    if isinstance(parsed := parse_nested(text), str):
        return None
    return text if (changed := rewrite(parsed)) == parsed else json.dumps(changed, ensure_ascii=False, default=data_uri)
