"""Parses one entry of `data.train_files` or `data.val_files`."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

DATA_SUFFIXES = (".parquet", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_COMPRESSION = re.compile(r"(?<!\.parquet)\.(gz|bz2|xz)$", re.IGNORECASE)
_PARTS = re.compile(r"(?:(?P<name>[^=/]+)=)?(?P<location>.+?)(?:@(?P<split>[^@/#.]+))?(?:#(?P<count>\d+))?", re.DOTALL)


def data_suffix(path: str) -> str | None:
    """Returns which of `DATA_SUFFIXES` a file has. A text file may also be compressed, as in `a.jsonl.gz`."""
    suffix = os.path.splitext(_COMPRESSION.sub("", path))[1].lower()
    return suffix if suffix in DATA_SUFFIXES else None


@dataclass(frozen=True)
class FileSpec:
    """A data source, written as `[name=]location[:subset][@split][#count]`."""

    location: str  # A file, a pattern of files, a data set's folder, or a hub id.
    name: str | None = None
    split: str | None = None
    count: int | None = None
    subset: str | None = None  # The name of one of a data set's configs.

    @classmethod
    def parse(cls, text: str) -> "FileSpec":
        """Splits an entry into its parts.

        The path of an existing file is never split, even if it has `=`, `:`, `@` or `#`.
        """
        parts = _PARTS.fullmatch(text)
        if parts is None or os.path.exists(text):
            return cls(text)
        spec = cls(parts["location"], parts["name"], parts["split"], int(parts["count"]) if parts["count"] else None)
        joined = f"{spec.name}={spec.location}"
        if spec.name and os.path.exists(joined):
            return replace(spec, location=joined, name=None)
        dataset, _, subset = spec.location.rpartition(":")
        is_dataset = os.path.isdir(os.path.expanduser(dataset)) or cls(dataset).is_hub_id
        if is_dataset and subset and "/" not in subset and not os.path.exists(spec.location):
            return replace(spec, location=dataset, subset=subset)
        return spec

    @property
    def stem(self) -> str:
        """The source's name without its folder and its suffixes. A pattern of files is named after its folder."""
        path = Path(_COMPRESSION.sub("", self.location))
        stem = path.parent.name if "*" in path.name else path.stem
        return f"{stem}_{self.subset}" if self.subset else stem

    @property
    def is_hub_id(self) -> bool:
        return (
            re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.location) is not None
            and not os.path.exists(self.location)
            and not data_suffix(self.location)
            and not self.location.lower().endswith(".zip")
        )

    def absolute(self) -> "FileSpec":
        """Returns the spec with an absolute path. A hub id stays as it is."""
        return self if self.is_hub_id else replace(self, location=os.path.abspath(os.path.expanduser(self.location)))

    def __str__(self) -> str:
        name = f"{self.name}=" if self.name else ""
        split = f"@{self.split}" if self.split else ""
        subset = f":{self.subset}" if self.subset else ""
        return name + self.location + subset + split + ("" if self.count is None else f"#{self.count}")
