"""Opens an entry of `data.train_files` or `data.val_files`: a file, a pattern, a folder, a zip file or a hub id.

PyArrow and `datasets` are imported on use, so that the rest of the trainer loads on a machine without them.
"""

import glob
import lzma
import os
import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.errors import ConfigError, ResourceUnavailable
from conf.file_spec import DATA_SUFFIXES, FileSpec, data_suffix
from trainer.data.archives import unpack
from trainer.data.file_cache import digest
from trainer.data.shards import Shard, Source

# A data set's card may set these, and only `datasets` applies them.
_LOADER_OPTIONS = ("field", "column_names", "names", "columns", "filters")


def open_source(spec: FileSpec, key: str, answer_key: str | None) -> Source:
    """Opens a source, with its images left encoded. `key` is the config key that named it, for error messages."""
    path = spec.location
    is_archive = os.path.isfile(path) and path.lower().endswith(".zip")
    if spec.is_hub_id or os.path.isdir(path) or is_archive:
        source = _open_dataset(spec, key, answer_key)
    else:
        files = [path] if os.path.isfile(path) else sorted(glob.glob(path, recursive=True))
        if not files:
            raise ResourceUnavailable(
                f"There is no file {path}. Point {key} at a parquet, JSON or CSV file, a folder or a hub id."
            )
        if spec.split or spec.subset or not all(map(data_suffix, files)):
            raise ConfigError(
                f"Cannot read {spec}. In {key}, a file ends in {', '.join(DATA_SUFFIXES)} or .zip, and has no @split. "
                "Save a spreadsheet as CSV UTF-8."
            )
        source = _open_files(path, files, key, answer_key)
    if not len(source):
        raise ConfigError(f"{source.label} has no rows. Remove it from {key}.")
    return source


def _open_files(label: str, files: list[str], key: str, answer_key: str | None) -> Source:
    import pyarrow as pa

    from trainer.data.tables import open_table

    shards, hashes = [], []
    for file in files:
        try:
            shard, content = open_table(file, answer_key)
        except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            fix = "Save it as UTF-8." if isinstance(error, UnicodeError) else f"Fix it, or change {key}."
            raise ConfigError(f"Cannot read {file}: {error}. {fix}") from None
        shards.append(replace(shard, name=os.path.basename(file)) if file != label else shard)
        hashes.append(content)
    has_text_answers = any(shard.has_text_answers for shard in shards)
    return Source(label, digest(hashes), [replace(shard, has_text_answers=has_text_answers) for shard in shards])


def _open_dataset(spec: FileSpec, key: str, answer_key: str | None) -> Source:
    """Opens a split of a hub data set, a folder or a zip file.

    `datasets` finds a local split's files, but they are read like any others. Its own readers would turn `007` into 7,
    and its cache would miss a replaced file.
    """
    import datasets

    from trainer.data.tables import label_names

    datasets.disable_progress_bars()
    location, split = spec.location, spec.split or "train"
    label = str(replace(spec, name=None, split=split, count=None))
    try:
        if os.path.isfile(location):
            location = _without_wrapping_folders(unpack(location))
        if any(Path(location, name).is_file() for name in ("state.json", "dataset_dict.json")):
            rows = _load_saved(location, spec)
        else:
            builder = None if spec.is_hub_id else datasets.load_dataset_builder(location, spec.subset)
            if builder and (files := _local_files(builder, location, split)):
                source = _open_files(label, files, key, answer_key)
                names = label_names(builder.info.features and builder.info.features.to_dict())
                shards = [
                    replace(shard, folders=(*shard.folders, location), label_names={**shard.label_names, **names})
                    for shard in source.shards
                ]
                return replace(source, shards=shards)
            rows = datasets.load_dataset(location, spec.subset, split=split)
        rows = rows if rows._indices is None else rows.flatten_indices()
    except ConfigError:
        raise
    except Exception as error:  # The hub client raises its own errors and its HTTP library's.
        kind = ResourceUnavailable if spec.is_hub_id and not isinstance(error, ValueError) else ConfigError
        raise kind(
            f"Cannot load the split {split} of {spec.location} ({type(error).__name__}: {error}). "
            f"Correct {key}, which takes org/name:config@split, or name the data's file."
        ) from None
    shard = Shard(rows.data.to_batches(), (location,), label_names=label_names(rows.features.to_dict()))
    return Source(label, rows._fingerprint, [shard])


def _load_saved(folder: str, spec: FileSpec) -> Any:
    """Loads what `Dataset.save_to_disk` or `DatasetDict.save_to_disk` wrote."""
    import datasets

    saved = datasets.load_from_disk(folder)
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    if spec.subset:
        raise ValueError("a saved data set has no configs")
    if (split := spec.split or "train") not in splits:
        raise ValueError(f"its splits are {', '.join(splits)}")
    return splits[split]


def _local_files(builder: Any, folder: str, split: str) -> list[str]:
    """Returns the parquet, JSON and CSV files of a folder's split, or none if only `datasets` can read it."""
    if any(getattr(builder.config, option, None) for option in _LOADER_OPTIONS) or builder.name == "videofolder":
        return []
    files = []
    for file in (builder.config.data_files or {}).get(split, []):
        inside = sorted(unpack(file).rglob("*")) if file.lower().endswith(".zip") else [Path(file)]
        files += [str(item) for item in inside if data_suffix(item.name) and not item.name.startswith(".")]
    if files or builder.name != "imagefolder":
        return files
    # `datasets` takes a folder with more images than data files for an image folder, and overlooks those files.
    beside = sorted(str(file) for file in Path(folder).iterdir() if data_suffix(file.name) and file.name[0] != ".")
    named = [file for file in beside if split in re.split("[^a-z]+", os.path.basename(file).lower())]
    return named or (beside if split == "train" and len(beside) == 1 else [])


def _without_wrapping_folders(folder: Path) -> str:
    """Returns the folder that was zipped, if the archive holds nothing else."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    return str(entries[0] if len(entries) == 1 and entries[0].is_dir() else folder)
