"""Opens data files and hub datasets through `datasets`, memory-mapped and with images left encoded."""

import contextlib
import glob
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from conf.errors import ConfigError, ResourceUnavailable
from conf.file_spec import DATA_SUFFIXES, FileSpec
from trainer.data.errors import BadRow
from trainer.data.formats import find_answer
from trainer.data.json_rows import json_rows

MAX_ROW_BYTES = 64 * 2**20
# This is part of each JSON file's cache key. Raise it when `_json_table` changes what it stores.
_JSON_CACHE_VERSION = 1


@dataclass(frozen=True)
class Source:
    """An opened data file or dataset split, whose records are read by index."""

    label: str  # The file's path, or `dataset@split`.
    folder: str  # The folder that relative media paths start from.
    version: str  # A cache key that changes when the content does.
    table: Any  # A `datasets` table.
    is_json: bool = False
    has_text_answers: bool = False  # Whether any row's answer is text. Set only for JSON, where types may be mixed.

    def __len__(self) -> int:
        return self.table.num_rows

    def record(self, index: int) -> dict[str, Any]:
        """Returns the record at `index` as a dictionary, and raises BadRow if it is too large or malformed."""
        row = self.table.fast_slice(index, 1)
        text = row["json"][0].as_py() if self.is_json else None
        if (row.nbytes if text is None else len(text)) > MAX_ROW_BYTES:
            raise BadRow(f"it is over the limit of {MAX_ROW_BYTES // 2**20} MiB; give its images as paths")
        if text is None:
            return row.to_pylist()[0]
        line = f"line {number}" if (number := row["line"][0].as_py()) else "it"
        try:
            record = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise BadRow(f"{line} is not valid JSON ({error}); JSON Lines need one whole object a line") from None
        if not isinstance(record, dict):
            raise BadRow(f"{line} is not a JSON object")
        return record


def open_source(spec: FileSpec, key: str, answer_key: str | None) -> Source:
    """Opens a parquet, JSON or JSON Lines file, a dataset folder or a hub dataset.

    `key` is the config key that named it, for error messages.
    """
    # These are imported here so that the rest of the trainer loads on a machine without PyArrow.
    import datasets
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    datasets.disable_progress_bars()
    if spec.is_hub_id or os.path.isdir(spec.location):
        return _open_dataset(spec, key)
    path = spec.location
    if not os.path.isfile(path):
        raise ResourceUnavailable(
            f"There is no file {path}. Point {key} at a parquet, JSON or JSON Lines file, or at a hub id."
        )
    if spec.split or not path.lower().endswith(DATA_SUFFIXES):
        raise ConfigError(
            f"Cannot read {spec}. In {key}, a file ends in {', '.join(DATA_SUFFIXES)}, and has no @split."
        )
    status, is_json = os.stat(path), not path.lower().endswith(".parquet")
    version = f"{path} {status.st_size} {status.st_mtime_ns}"
    try:
        is_empty = next(json_rows(path), None) is None if is_json else pq.read_metadata(path).num_rows == 0
        if is_empty:
            raise ConfigError(f"{path} has no rows. Remove it from {key}.")
        # `load_dataset` is avoided, because it reports each load to a server.
        table = (
            _json_table(path, version, answer_key) if is_json else datasets.Dataset.from_parquet(glob.escape(path)).data
        )
    except (OSError, ValueError, RecursionError, pa.ArrowException, datasets.exceptions.DatasetsError) as error:
        cause = error.__cause__ or error
        fix = "Save it as UTF-8." if isinstance(cause, UnicodeError) else f"Fix it, or change {key}."
        raise ConfigError(f"Cannot read {path}: {cause}. {fix}") from None
    has_text_answers = is_json and pc.any(table.column("has_text_answer")).as_py()
    return Source(path, os.path.dirname(path), version, table, is_json, has_text_answers)


def _open_dataset(spec: FileSpec, key: str) -> Source:
    import datasets

    split = spec.split or "train"
    try:
        rows = datasets.load_dataset(spec.location, split=split).flatten_indices()
    except Exception as error:  # The hub client raises its own errors and its HTTP library's.
        kind = ResourceUnavailable if spec.is_hub_id and not isinstance(error, ValueError) else ConfigError
        raise kind(
            f"Cannot load the split {split} of {spec.location} ({type(error).__name__}: {error}). "
            f"Correct {key}, or download the data and name its file."
        ) from None
    return Source(f"{spec.location}@{split}", spec.location, rows._fingerprint, rows.data)


def _json_table(path: str, version: str, answer_key: str | None) -> Any:
    """Returns a cached table that holds each row of a JSON file as text."""
    import datasets

    types = {"line": "int64", "json": "large_string", "has_text_answer": "bool"}
    features = datasets.Features({name: datasets.Value(kind) for name, kind in types.items()})
    arguments = {"path": path, "answer_key": answer_key, "cache_key": f"{_JSON_CACHE_VERSION} {version}"}
    return datasets.Dataset.from_generator(_stored_rows, features, gen_kwargs=arguments).data


def _stored_rows(path: str, answer_key: str | None, cache_key: str) -> Iterator[dict[str, Any]]:
    """Yields the rows of `_json_table`. `cache_key` is there only for `datasets` to hash with the other arguments."""
    for line, text in json_rows(path):
        answer = None
        with contextlib.suppress(ValueError, RecursionError):  # `Source.record` reports a bad row later.
            record = json.loads(text) if len(text) <= MAX_ROW_BYTES else None
            if isinstance(record, dict) and (answer_at := find_answer(record, answer_key)):
                answer = answer_at[0][answer_at[1]]
        yield {"line": line, "json": text, "has_text_answer": isinstance(answer, str)}
