"""Writes records as JSON Lines or parquet, a few at a time, so that each cell reads back as it was."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data.shards import Shard
from trainer.generate.records import Record
from trainer.generate.relocation import data_uri

_GROUP_ROWS, _GROUP_BYTES = 1024, 8 * 2**20  # A row group of parquet ends at either.
_LINE_BREAK = re.compile("[\x85\u2028\u2029]")  # Some readers take these for a line's end.
_SURROGATE = re.compile("[\ud800-\udfff]")
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}
_MIXED = "mixed"
# The type of a column's cells so far: None, an Arrow type, a list of its items' type, a dictionary of its fields'
# types, or _MIXED.
Shape = Any


def write_json_lines(file: Path, records: Iterable[Record]) -> None:
    with file.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        for record in records:
            text = json.dumps(record, ensure_ascii=False, default=_as_json)
            stream.write(_LINE_BREAK.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n")


def write_parquet(file: Path, records: Callable[[], Iterable[Record]], shards: list[Shard], new: set[str]) -> None:
    """Reads the records twice: for the columns' types, and then to write them.

    A column keeps its type in the input's `shards`, unless it is `new`. If its cells fit no one type, as the answers
    7 and 7.5 do not, it gets Arrow's JSON type.
    """
    schemas = [shard.batches[0].schema for shard in shards if shard.kind == "arrow" and shard.batches]
    is_uniform = 0 < len(schemas) == len(shards) and all(schema == schemas[0] for schema in schemas)
    declared = {own.name: own.type for own in schemas[0] if "arrow.json" not in str(own.type)} if is_uniform else {}
    shapes: dict[str, Shape] = {}
    for record in records():
        for name, cell in record.items():
            shapes[name] = _widened(shapes.get(name), cell)
            if name in declared and (name in new or not _fits(cell, declared[name])):
                del declared[name]
    types = {name: declared.get(name) or _arrow_type(shape) for name, shape in shapes.items()}
    features = (schemas[0].metadata or {}).get(b"huggingface") if is_uniform else None
    schema = pa.schema(types, {b"huggingface": features} if features else None)
    with file.open("wb") as stream, pq.ParquetWriter(stream, schema) as writer:
        for group in _groups(records()):
            columns = [_column([record.get(name) for record in group], kind) for name, kind in types.items()]
            writer.write_batch(pa.record_batch(columns, schema))
            del group, columns  # They would stay while the next group is collected.
            pa.default_memory_pool().release_unused()


def _as_json(value: Any) -> str:
    return data_uri(value) if isinstance(value, bytes) else str(value)


def _fits(cell: Any, kind: Any) -> bool:
    try:
        pa.array([cell], kind)
    except (pa.ArrowException, ValueError, TypeError, OverflowError):
        return False
    return True


def _widened(shape: Shape, cell: Any) -> Shape:
    """Returns the shape that also holds this cell unchanged."""
    if cell is None or shape is _MIXED:
        return shape
    if isinstance(cell, list):
        if not isinstance(shape, list | None):
            return _MIXED
        item = shape[0] if shape else None
        for value in cell:
            item = _widened(item, value)
        return _MIXED if item is _MIXED else [item]
    if isinstance(cell, dict):
        shape = dict.fromkeys(cell) if shape is None else shape
        has_names = bool(cell) and all(isinstance(name, str) for name in cell)
        if not (has_names and isinstance(shape, dict) and shape.keys() == cell.keys()):
            return _MIXED
        fields = {name: _widened(known, cell[name]) for name, known in shape.items()}
        return _MIXED if any(own is _MIXED for own in fields.values()) else fields
    if (isinstance(cell, int) and abs(cell) >= 2**63) or (isinstance(cell, str) and _SURROGATE.search(cell)):
        return _MIXED
    kind = _SCALARS.get(type(cell)) or pa.scalar(cell).type
    return kind if shape is None or (isinstance(shape, pa.DataType) and shape == kind) else _MIXED


def _arrow_type(shape: Shape) -> Any:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):
        return pa.struct({name: _arrow_type(field) for name, field in shape.items()})
    return pa.null() if shape is None else pa.json_() if shape is _MIXED else shape


def _column(cells: list[Any], kind: Any) -> Any:
    if kind == pa.json_():
        cells = [None if cell is None else json.dumps(cell, default=_as_json) for cell in cells]
    return pa.array(cells, kind)


def _groups(records: Iterable[Record]) -> Iterator[list[Record]]:
    group, size = [], 0
    for record in records:
        group.append(record)
        size += _size(record)
        if len(group) == _GROUP_ROWS or size > _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _size(cell: Any) -> int:
    if isinstance(cell, list | dict):
        return sum(map(_size, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str | bytes) else 8
