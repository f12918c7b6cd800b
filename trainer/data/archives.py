"""Unpacks zip files into the cache, so that what is in them can be read as ordinary files."""

import functools
import os
import shutil
import zipfile
import zlib
from pathlib import Path

from trainer.data.file_cache import cached_copy, content_hash, stamp


def unpack(archive: str) -> Path:
    """Returns the folder that holds a zip file's contents. Raises OSError if it cannot be unpacked."""
    return _unpack(archive, stamp(archive))


def find_in_archives(path: str) -> str | None:
    """Returns the unpacked file for a path that leads into a zip file, or None.

    `images.zip/a.png` does, and so does `images/a.png` where there is only `images.zip`.
    """
    file = Path(os.path.abspath(path))
    for folder in file.parents[:-1]:
        archive = str(folder) if folder.suffix.lower() == ".zip" else f"{folder}.zip"
        if os.path.isfile(archive):
            inner = file.relative_to(folder).as_posix()
            for member in (inner, f"{Path(archive).stem}/{inner}"):
                if member in _members(archive, stamp(archive)):
                    return str(unpack(archive) / member)
    return None


@functools.lru_cache(64)
def _members(archive: str, _stamp: object) -> frozenset[str]:
    with _open(archive) as opened:
        return frozenset(member.filename for member in opened.infolist())


@functools.lru_cache(1024)
def _unpack(archive: str, _stamp: object) -> Path:
    def fill(folder: Path) -> None:
        with _open(archive) as opened:
            if (size := sum(member.file_size for member in opened.infolist())) > shutil.disk_usage(folder).free:
                raise OSError(f"{archive} unpacks to {size:,} bytes; point LOOKONCE_CACHE at a disk with room")
            try:
                opened.extractall(folder, [item for item in opened.infolist() if "__MACOSX" not in item.filename])
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
                raise OSError(f"{archive} cannot be unpacked: {error}") from None

    return cached_copy(archive, content_hash(archive), fill)


def _open(archive: str) -> zipfile.ZipFile:
    try:
        opened = zipfile.ZipFile(archive)
    except zipfile.BadZipFile as error:
        raise OSError(f"{archive} cannot be unpacked: {error}") from None
    for member in opened.infolist():
        member.filename = member.filename.replace("\\", "/")  # PowerShell writes backslashes.
    return opened
