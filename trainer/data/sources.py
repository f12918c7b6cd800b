"""Opens data through `datasets`: memory-mapped, with images left encoded."""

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
from trainer.data.formats import answer_place
from trainer.data.json_rows import json_rows

MAX_ROW_BYTES = 64 * 2**20
# Part of each JSON file's cache key. Raise it when `_json_table` changes what it stores.
_JSON_LAYOUT = 1


@dataclass(frozen=True)
class Source:
    label: str  # The file, or the data set and its split.
    folder: str  # Where its relative paths start.
    version: str  # Changes when its content does.
    table: Any  # A `datasets` table.
    is_json: bool = False
    has_text_answers: bool = False  # Of JSON, where only some rows' answers may be.

    def __len__(self) -> int:
        return self.table.num_rows

    def record(self, index: int) -> dict[str, Any]:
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
    # Imported here, so that the rest of the trainer loads on a machine without PyArrow.
    import datasets
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    datasets.disable_progress_bars()
    if spec.is_hub_id or os.path.isdir(spec.location):
        return _open_data_set(spec, key)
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
        if (next(json_rows(path), None) is None) if is_json else (pq.read_metadata(path).num_rows == 0):
            raise ConfigError(f"{path} has no rows. Remove it from {key}.")
        # Not `load_dataset`, which reports each load to a server.
        table = (
            _json_table(path, version, answer_key) if is_json else datasets.Dataset.from_parquet(glob.escape(path)).data
        )
    except (OSError, ValueError, RecursionError, pa.ArrowException, datasets.exceptions.DatasetsError) as error:
        cause = error.__cause__ or error
        fix = "Save it as UTF-8." if isinstance(cause, UnicodeError) else f"Fix it, or change {key}."
        raise ConfigError(f"Cannot read {path}: {cause}. {fix}") from None
    has_text_answers = is_json and pc.any(table.column("has_text_answer")).as_py()
    return Source(path, os.path.dirname(path), version, table, is_json, has_text_answers)


def _open_data_set(spec: FileSpec, key: str) -> Source:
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
    import datasets

    types = {"line": "int64", "json": "large_string", "has_text_answer": "bool"}
    features = datasets.Features({name: datasets.Value(kind) for name, kind in types.items()})
    arguments = {"path": path, "answer_key": answer_key, "cache_key": f"{_JSON_LAYOUT} {version}"}
    return datasets.Dataset.from_generator(_stored_rows, features, gen_kwargs=arguments).data


def _stored_rows(path: str, answer_key: str | None, cache_key: str) -> Iterator[dict[str, Any]]:
    for line, text in json_rows(path):
        answer = None
        with contextlib.suppress(ValueError, RecursionError):  # `Source.record` names a bad row.
            record = json.loads(text) if len(text) <= MAX_ROW_BYTES else None
            if isinstance(record, dict) and (place := answer_place(record, answer_key)):
                answer = place[0][place[1]]
        yield {"line": line, "json": text, "has_text_answer": isinstance(answer, str)}
