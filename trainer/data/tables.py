"""Converts a parquet, JSON or CSV file into a cached Arrow file, and maps that into memory."""

import bz2
import contextlib
import gzip
import json
import lzma
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from conf.file_spec import data_suffix
from trainer.data.csv_rows import csv_rows
from trainer.data.errors import BadRow
from trainer.data.file_cache import cached_copy, content_hash, digest
from trainer.data.formats import find_answer
from trainer.data.json_rows import json_rows
from trainer.data.shards import MAX_ROW_BYTES, TOO_LARGE, Shard

# A JSON or CSV row is kept as JSON text, or as the problem that makes it a bad row.
TEXT_COLUMNS = pa.schema(
    {"line": pa.int64(), "json": pa.large_string(), "problem": pa.string(), "has_text_answer": pa.bool_()}
)
_FORMAT_VERSION = 3  # Raise it when a cached table would hold something else.
_PARQUET_BATCH_ROWS = 64  # A batch's images must stay under Arrow's limit of 2 GiB for a column.
_TEXT_BATCH_ROWS, _TEXT_BATCH_BYTES = 4096, 16 * 2**20
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def open_table(path: str, answer_key: str | None) -> tuple[Shard, str]:
    """Returns a data file's rows, and the hash of its content."""
    suffix, content = data_suffix(path), content_hash(path)
    kind: Any = {".parquet": "arrow", ".csv": "csv", ".tsv": "csv"}.get(suffix or "", "json")

    def fill(folder: Path) -> None:
        if kind == "arrow":
            with _open_parquet(path) as file:
                _write(folder, file.schema_arrow, file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False))
            pa.default_memory_pool().release_unused()
        else:
            rows = _csv_rows(path) if kind == "csv" else _json_rows(path, answer_key)
            _write(folder, TEXT_COLUMNS, _batched(rows))

    folder = cached_copy(path, digest(_FORMAT_VERSION, content, kind == "json" and answer_key), fill)
    reader = pa.ipc.open_stream(pa.memory_map(os.fsencode(folder / "rows.arrow")))
    batches = list(reader)
    has_text_answers = kind == "json" and any(pc.any(batch["has_text_answer"]).as_py() for batch in batches)
    described = json.loads((reader.schema.metadata or {}).get(b"huggingface", "{}"))
    names = label_names(described.get("info", {}).get("features"))
    is_metadata = os.path.basename(path).lower().startswith("metadata.")
    return Shard(batches, (os.path.dirname(path),), kind, names, has_text_answers, is_metadata), content


def label_names(feature: Any, column: str = "") -> dict[str, list[str]]:
    """Returns the names of each `ClassLabel` by dotted column, given features as `datasets` writes them in JSON."""
    if isinstance(feature, list) and feature:
        return label_names(feature[0], column)
    if not isinstance(feature, dict):
        return {}
    if feature.get("_type") == "ClassLabel":
        return {column: feature.get("names") or []}
    if "_type" in feature:
        return label_names(feature.get("feature"), column)
    found = (label_names(inner, f"{column}.{name}" if column else name) for name, inner in feature.items())
    return {name: names for columns in found for name, names in columns.items()}


@contextlib.contextmanager
def _open_parquet(path: str) -> Iterator[Any]:
    """Maps the file if it can. Reading would copy each page twice before unpacking it, and one may hold 1024 images."""
    try:
        stream, buffer_size = pa.memory_map(os.fsencode(path)), 0
    except OSError:  # Without a buffer, it would read a row group's whole column, which may be all the file's images.
        stream, buffer_size = pa.OSFile(os.fsencode(path)), 2**20
    with stream, pq.ParquetFile(stream, pre_buffer=False, buffer_size=buffer_size) as file:
        yield file


def _write(folder: Path, schema: Any, batches: Iterable[Any]) -> None:
    # The stream format, unlike the file format, lets each batch have its own dictionaries.
    with (folder / "rows.arrow").open("wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
            pa.default_memory_pool().release_unused()


def _batched(rows: Iterable[dict[str, Any]]) -> Iterator[Any]:
    batch, size = [], 0
    for row in rows:
        length = len(row.get("json", ""))
        batch.append(row if length <= MAX_ROW_BYTES else {"line": row["line"], "problem": TOO_LARGE})
        size += length
        if len(batch) == _TEXT_BATCH_ROWS or size > _TEXT_BATCH_BYTES:
            yield pa.RecordBatch.from_pylist(batch, TEXT_COLUMNS)
            batch, size = [], 0
    if batch:
        yield pa.RecordBatch.from_pylist(batch, TEXT_COLUMNS)


def _open_text(path: str) -> TextIO:
    """Opens a file in the encoding that `json.loads` would take: Excel and PowerShell also write UTF-16."""
    opener = _OPENERS.get(Path(path).suffix.lower(), open)
    with opener(path, "rb") as file:
        return opener(path, "rt", encoding=json.detect_encoding(file.read(4)))


def _json_rows(path: str, answer_key: str | None) -> Iterator[dict[str, Any]]:
    with _open_text(path) as file:
        for line, text in json_rows(file):
            answer = None
            with contextlib.suppress(ValueError, RecursionError, BadRow):  # `Shard.record` reports a bad row later.
                record = json.loads(text) if len(text) <= MAX_ROW_BYTES else None
                if isinstance(record, dict) and (answer_at := find_answer(record, answer_key)):
                    answer = answer_at.holder[answer_at.name]
            yield {"line": line, "json": text, "has_text_answer": isinstance(answer, str)}


def _csv_rows(path: str) -> Iterator[dict[str, Any]]:
    with _open_text(path) as file:
        for line, record in csv_rows(file, "\t" if data_suffix(path) == ".tsv" else ","):
            if isinstance(record, str):
                yield {"line": line, "problem": record}
            else:
                yield {"line": line, "json": json.dumps(record, ensure_ascii=False)}
