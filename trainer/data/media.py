"""Finds the bytes of an image or a video, however a row refers to them."""

import base64
import binascii
import hashlib
import http.client
import io
import os
import re
import time
import unicodedata
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from conf.paths import cache_dir, create_once
from trainer.data.archives import find_in_archives
from trainer.data.cells import is_blank
from trainer.data.errors import BadRow

# Encoded bytes, or the path of the file that holds them.
Media = bytes | str

MAX_DOWNLOAD_BYTES = 256 * 2**20
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{64,}={0,2}\s*")
_REFERENCE_KEYS = ("bytes", "path", "image", "url", "image_url", "video", "video_url", "frames")


def media_entries(cell: Any) -> list[Any]:
    """Returns the entries of an image or video column, without the missing values that tables pad a row with."""
    entries = cell if isinstance(cell, list) else [cell]
    return [
        entry for entry in entries if not all(map(is_blank, entry.values() if isinstance(entry, dict) else [entry]))
    ]


@dataclass(frozen=True)
class Locator:
    """Resolves a row's image or video cell, which may be bytes, a path, a URL or base64 text."""

    data_folders: tuple[str, ...]
    timeout_s: float

    def locate(self, cell: Any) -> Media:
        """Returns the cell's bytes, or the path of a local file that holds them.

        A relative path is tried beside the data file, then in the working folder, and then in their zip files.
        """
        while isinstance(cell, dict):
            cell = next(filter(None, map(cell.get, _REFERENCE_KEYS)), None)
        if isinstance(cell, bytes):
            return cell
        if not isinstance(cell, str) or not cell:
            raise BadRow("an image or video is empty, or is neither bytes, a path nor a URL")
        if cell.startswith(("http://", "https://")):
            return self._download(cell)
        if cell.startswith("data:"):
            return _from_base64(cell.partition(",")[2])
        if file := self._find_file(cell):
            return file
        if _BASE64.fullmatch(cell):
            return _from_base64(cell)
        hint = '; write several as ["a.png", "b.png"]' * bool(re.search(r"\.\w{3,4}\s*[,;|\s]", cell[:200]))
        raise BadRow(f"there is no file {cell[:200]}, beside the data or in the working folder{hint}")

    def _find_file(self, cell: str) -> str | None:
        if zipped := re.fullmatch("zip://(.+?)::(.+)", cell):  # This is how `datasets` names a file in an archive.
            cell = f"{zipped[2]}/{zipped[1]}"
        path = os.path.expanduser(cell.removeprefix("file://"))
        # Windows writes backslashes, and macOS may store an accent as a character of its own.
        slashed = path.strip().replace("\\", "/")
        spellings = dict.fromkeys([path, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)])
        candidates = [os.path.join(folder, name) for name in spellings for folder in (*self.data_folders, "")]
        if file := next(filter(os.path.isfile, candidates), None):
            return os.path.abspath(file)
        try:
            return None if _BASE64.fullmatch(cell) else next(filter(None, map(find_in_archives, candidates)), None)
        except OSError as error:
            raise BadRow(f"cannot read {cell[:200]} ({error})") from None

    def _download(self, url: str) -> str:
        """Downloads a URL into the cache and returns the file's path. Later epochs and runs reuse that file."""

        def fetch(folder: Path) -> None:
            deadline, address = time.monotonic() + self.timeout_s, urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
            with urllib.request.urlopen(address, timeout=self.timeout_s) as reply, (folder / "file").open("wb") as file:
                while block := reply.read1(2**20):
                    file.write(block)
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
                    if file.tell() > MAX_DOWNLOAD_BYTES:
                        raise OSError(f"over the limit of {MAX_DOWNLOAD_BYTES} bytes")
                if reply.length:
                    raise OSError("the reply was cut off")

        folder = cache_dir() / "downloads" / hashlib.sha256(url.encode()).hexdigest()
        try:
            create_once(folder, fetch)
        except (OSError, ValueError, http.client.HTTPException) as error:
            # The message leaves out the query, which may hold a signature.
            shown = url.partition("?")[0]
            raise BadRow(f"cannot download {shown} ({error}; data.download_timeout_s={self.timeout_s:g})") from None
        return str(folder / "file")


class FileCopy(bytes):
    """A file's bytes, together with the path that they were read from."""

    path: str  # Error messages name the file.


def read_into_memory(media: Media) -> bytes:
    """Returns the media as bytes, for a process that may not have access to the file."""
    if isinstance(media, bytes):
        return media
    try:
        copy = FileCopy(Path(media).read_bytes())
    except OSError as error:
        raise BadRow(f"cannot read {media} ({error})") from None
    copy.path = media
    return copy


def open_media(media: Media) -> BinaryIO:
    return io.BytesIO(media) if isinstance(media, bytes) else open(media, "rb")


def describe(media: Media, kind: str) -> str:
    """Returns a phrase that names an image or video in an error message."""
    path = media.path if isinstance(media, FileCopy) else media
    return f"an embedded {kind}" if isinstance(path, bytes) else f"the {kind} {path}"


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==")
    except (binascii.Error, ValueError) as error:
        raise BadRow(f"an image or video is neither a file nor valid base64 ({error})") from None
