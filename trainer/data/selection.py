"""Which rows of each file go to training and to validation: `#N` and `data.val_ratio`."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from conf.data_schema import DataConfig
from conf.errors import ConfigError
from conf.file_spec import FileSpec
from trainer.data.sources import Source, open_source

MAX_COUNT = 100_000_000
# Not the run's seed: runs that differ in seed must see the same rows to be comparable.
_SEED = 0


@dataclass(frozen=True)
class FileSelection:
    source: Source
    indices: np.ndarray  # Into the source; may repeat.
    first_number: int  # The source's row 0 among all loaded files.
    name: str | None  # The user's.
    source_name: str  # The `data_source` of rows that have none.


def open_selections(config: DataConfig, with_training: bool) -> tuple[list[FileSelection], list[FileSelection]]:
    """Training and validation parts. Held-out rows are numbered after the validation files'."""
    train: list[FileSelection] = []
    val: list[FileSelection] = []
    for text in config.val_files:
        spec = FileSpec.parse(text)
        val.append(_take(_whole(spec, "data.val_files", config, val), spec))
    for text in config.train_files if with_training else []:
        spec = FileSpec.parse(text)
        part = _whole(spec, "data.train_files", config, train)
        # Before any repeating, so that no row is on both sides.
        if config.val_ratio:
            held = max(round(len(part.source) * config.val_ratio), 1)
            order = np.random.default_rng(_SEED).permutation(len(part.source))
            val.append(replace(part, indices=np.sort(order[:held]), first_number=_next_number(val)))
            part = replace(part, indices=np.sort(order[held:]))
        train.append(_take(part, spec))
    return train, _told_apart(val)


def _told_apart(parts: list[FileSelection]) -> list[FileSelection]:
    """`a/test.json` and `b/test.json` are two validation sets, named by their last folder too."""
    stems = Counter(stem for stem, _ in {(part.source_name, part.source.label) for part in parts})
    return [
        replace(part, source_name="_".join(Path(part.source.label).parts[-2:])) if stems[part.source_name] > 1 else part
        for part in parts
    ]


def _whole(spec: FileSpec, key: str, config: DataConfig, earlier: list[FileSelection]) -> FileSelection:
    if spec.count is not None and not 0 < spec.count <= MAX_COUNT:
        raise ConfigError(f"{spec} in {key} asks for {spec.count} rows. Ask for 1 to {MAX_COUNT:,}.")
    source = open_source(spec, key, config.answer_key)
    return FileSelection(source, np.arange(len(source)), _next_number(earlier), spec.name, Path(spec.location).stem)


def _next_number(parts: list[FileSelection]) -> int:
    return sum(len(part.source) for part in parts)


def _take(part: FileSelection, spec: FileSpec) -> FileSelection:
    """Exactly `count` rows: whole copies, then distinct random rows."""
    if spec.count is None or not len(part.indices):
        return part
    copies, rest = divmod(spec.count, len(part.indices))
    drawn = np.sort(np.random.default_rng(_SEED).choice(part.indices, rest, replace=False))
    return replace(part, indices=np.concatenate([np.tile(part.indices, copies), drawn]))
