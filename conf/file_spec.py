"""Parses one entry of `data.train_files` or `data.val_files`."""

import os
import re
from dataclasses import dataclass, replace

DATA_SUFFIXES = (".parquet", ".json", ".jsonl")
_PARTS = re.compile(r"(?:(?P<name>[^=/]+)=)?(?P<location>.+?)(?:@(?P<split>[^@/#.]+))?(?:#(?P<count>\d+))?", re.DOTALL)


@dataclass(frozen=True)
class FileSpec:
    """A data source, written as `[name=]location[@split][#count]`."""

    location: str  # A file, a data set's folder, or a hub id.
    name: str | None = None
    split: str | None = None
    count: int | None = None

    @classmethod
    def parse(cls, text: str) -> "FileSpec":
        """Splits an entry into its parts.

        The path of an existing file is never split, even if it has `=`, `@` or `#`.
        """
        parts = _PARTS.fullmatch(text)
        if parts is None or os.path.exists(text):
            return cls(text)
        spec = cls(parts["location"], parts["name"], parts["split"], int(parts["count"]) if parts["count"] else None)
        joined = f"{spec.name}={spec.location}"
        return replace(spec, location=joined, name=None) if spec.name and os.path.exists(joined) else spec

    @property
    def is_hub_id(self) -> bool:
        return (
            re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.location) is not None
            and not os.path.exists(self.location)
            and not self.location.lower().endswith(DATA_SUFFIXES)
        )

    def absolute(self) -> "FileSpec":
        """Returns the spec with an absolute path. A hub id stays as it is."""
        return self if self.is_hub_id else replace(self, location=os.path.abspath(os.path.expanduser(self.location)))

    def __str__(self) -> str:
        name = f"{self.name}=" if self.name else ""
        split = f"@{self.split}" if self.split else ""
        return name + self.location + split + ("" if self.count is None else f"#{self.count}")
