"""Writes and checks `checksums.json`, which lists every other file of a checkpoint or of an exported model."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from conf.errors import ConfigError
from conf.text_files import read_json
from workers.checksums import CHECKSUMS, checksum, checksums

# It returns each file's checksum, or the error that reading it gave. A run lets its ranks share that work.
ComputeChecksums = Callable[[list[Path]], list[str | OSError]]


def write_checksums(folder: Path, known: dict[Path, str]) -> None:
    """Lists the folder's files with their checksums. Only files that are not in `known` are read for it."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    listed = {file.relative_to(folder).as_posix(): known.get(file) or checksum(file) for file in files}
    (folder / CHECKSUMS).write_text(json.dumps(listed, indent=1) + "\n", encoding="utf-8")


def read_checksums(folder: Path) -> dict[Path, str]:
    return {folder / name: value for name, value in read_json(folder / CHECKSUMS).items()}


def check_files(expected: dict[Path, str], compute: ComputeChecksums = checksums) -> None:
    """Raises a ConfigError that names the first file which is missing or differs from its checksum."""
    for (file, wanted), found in zip(expected.items(), compute(list(expected)), strict=True):
        if isinstance(found, OSError):
            raise ConfigError(f"Cannot read {file}: {found.strerror}.")
        if found != wanted:
            raise ConfigError(f"{file} does not match its checksum.")


def check_exported_weights(files: Iterable[Path], compute: ComputeChecksums) -> None:
    """Checks those weight files that an export wrote. Other models have no checksums."""
    expected = {}
    for file in files:
        folder = file.parent.parent if file.parent.name == "adapter" else file.parent
        if (folder / CHECKSUMS).exists() and (wanted := read_checksums(folder).get(file)):
            expected[file] = wanted
    try:
        check_files(expected, compute)
    except ConfigError as error:
        raise ConfigError(
            f"{error} Copy or export the model again. If you changed it on purpose, delete its {CHECKSUMS}."
        ) from None
