"""Selects each file's rows for training and validation, following its `#N` suffix and `data.val_ratio`."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from conf.data_schema import DataConfig
from conf.errors import ConfigError
from conf.file_spec import FileSpec
from trainer.data.shards import Source
from trainer.data.sources import open_source

MAX_COUNT = 100_000_000
# This seed is fixed, because runs with different seeds must see the same rows to be comparable.
_SEED = 0


@dataclass(frozen=True)
class FileSelection:
    """The rows that are selected from one file."""

    source: Source
    indices: np.ndarray  # The rows' indices in the source. An index may repeat.
    first_number: int  # The `Row.number` of the source's first row.
    name: str | None  # The name that the user gave the file, as in `name=path`.
    source_name: str  # The `data_source` of rows that have none.


def open_selections(config: DataConfig, with_training: bool) -> tuple[list[FileSelection], list[FileSelection]]:
    """Opens the data files, and returns the training selections and the validation selections.

    Rows that `data.val_ratio` holds out are numbered after the rows of the validation files.
    """
    train: list[FileSelection] = []
    val: list[FileSelection] = []
    for text in config.val_files:
        spec = FileSpec.parse(text)
        val.append(_resample(_select_all(spec, "data.val_files", config, val), spec))
    for text in config.train_files if with_training else []:
        spec = FileSpec.parse(text)
        selection = _select_all(spec, "data.train_files", config, train)
        # The split comes before `#N` repeats rows, so that no row is in both training and validation.
        if config.val_ratio:
            held_out = max(round(len(selection.source) * config.val_ratio), 1)
            order = np.random.default_rng(_SEED).permutation(len(selection.source))
            val.append(replace(selection, indices=np.sort(order[:held_out]), first_number=_next_number(val)))
            selection = replace(selection, indices=np.sort(order[held_out:]))
        train.append(_resample(selection, spec))
    return train, _disambiguate_names(val)


def _disambiguate_names(selections: list[FileSelection]) -> list[FileSelection]:
    """Adds the parent folder to source names that several files have in common.

    This keeps `a/test.json` and `b/test.json` as two validation sets.
    """
    stems = Counter(stem for stem, _ in {(selection.source_name, selection.source.label) for selection in selections})
    return [
        replace(selection, source_name="_".join(Path(selection.source.label).parts[-2:]))
        if stems[selection.source_name] > 1
        else selection
        for selection in selections
    ]


def _select_all(spec: FileSpec, key: str, config: DataConfig, preceding: list[FileSelection]) -> FileSelection:
    """Opens a file and selects all its rows, numbering them after those of `preceding`."""
    if spec.count is not None and not 0 < spec.count <= MAX_COUNT:
        raise ConfigError(f"{spec} in {key} asks for {spec.count} rows. Ask for 1 to {MAX_COUNT:,}.")
    source = open_source(spec, key, config.answer_key)
    return FileSelection(source, np.arange(len(source)), _next_number(preceding), spec.name, spec.stem)


def _next_number(selections: list[FileSelection]) -> int:
    return sum(len(selection.source) for selection in selections)


def _resample(selection: FileSelection, spec: FileSpec) -> FileSelection:
    """Selects exactly `spec.count` rows: as many whole copies as fit, then a random sample without replacement."""
    if spec.count is None or not len(selection.indices):
        return selection
    copies, rest = divmod(spec.count, len(selection.indices))
    drawn = np.sort(np.random.default_rng(_SEED).choice(selection.indices, rest, replace=False))
    return replace(selection, indices=np.concatenate([np.tile(selection.indices, copies), drawn]))
