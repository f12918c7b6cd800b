"""An opened data source: memory-mapped rows in one or more shards, which are read by index."""

import bisect
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.data.cells import MAX_DEPTH, TOO_DEEP, check_depth, parse_nested
from trainer.data.errors import BadRow

MAX_ROW_BYTES = 64 * 2**20
TOO_LARGE = f"is over the limit of {MAX_ROW_BYTES // 2**20} MiB; give its images as paths"
_JSON_TYPE = "arrow.json"


@dataclass(frozen=True)
class Shard:
    """The rows of one file, or of a data set that `datasets` has loaded."""

    batches: Sequence[Any]  # Arrow record batches. For JSON and CSV, they have `tables.TEXT_COLUMNS`.
    folders: tuple[str, ...]  # The folders that relative media paths start from.
    kind: Literal["arrow", "json", "csv"] = "arrow"
    label_names: Mapping[str, list[str]] = field(default_factory=dict)  # Of each `ClassLabel` column, by dotted name.
    has_text_answers: bool = False  # Whether any row's answer is text. Set only for JSON, where types may be mixed.
    is_metadata: bool = False  # Whether it is an image folder's `metadata` file, in which `file_name` is the image.
    name: str = ""  # The file's name in messages, if the source has several.

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.batches))]

    def __len__(self) -> int:
        return self._starts[-1]

    def record(self, index: int) -> dict[str, Any]:
        """Returns the record at `index` as a dictionary, and raises BadRow if it is too large or malformed."""
        number = bisect.bisect_right(self._starts, index) - 1
        batch, index = self.batches[number], index - self._starts[number]
        record = self._arrow_record(batch.slice(index, 1)) if self.kind == "arrow" else self._text_record(batch, index)
        return {_media_column(name): cell for name, cell in record.items()} if self.is_metadata else record

    @functools.cached_property
    def _json_columns(self) -> list[Any]:
        return [column for column in self.batches[0].schema if _JSON_TYPE in str(column.type)]

    def _arrow_record(self, row: Any) -> dict[str, Any]:
        if row.nbytes > MAX_ROW_BYTES:
            raise BadRow(f"it {TOO_LARGE}")
        try:
            record = row.to_pylist(maps_as_pydicts="lossy")[0]
            for column in self._json_columns:
                record[column.name] = _decode_json(record[column.name], column.type)
                check_depth([record[column.name]])
        except RecursionError:
            raise BadRow(TOO_DEEP) from None
        except (ValueError, OverflowError, TypeError) as error:
            raise BadRow(f"a cell cannot be read ({error})") from None
        return record

    def _text_record(self, batch: Any, index: int) -> dict[str, Any]:
        def bad_row(problem: str) -> BadRow:
            line = batch["line"][index].as_py()
            return BadRow(f"line {line}{self.name and f' of {self.name}'} {problem}" if line else f"it {problem}")

        if (text := batch["json"][index].as_py()) is None:
            raise bad_row(batch["problem"][index].as_py())
        try:
            record = json.loads(text)
        except RecursionError:
            raise BadRow(TOO_DEEP) from None
        except ValueError as error:
            fix = "JSON Lines need one whole object a line, and no comment, code fence or trailing comma"
            raise bad_row(f"is not valid JSON ({error}); {fix}") from None
        if not isinstance(record, dict):
            raise bad_row("is not a JSON object")
        if text.count("[") + text.count("{") > MAX_DEPTH:
            check_depth(record)
        return record

    def read_answer(self, cell: Any, column: str) -> Any:
        """Returns the answer that a cell stands for in this kind of file."""
        if names := self.label_names.get(column):
            return _label_name(cell, names)
        if self.has_text_answers and isinstance(cell, int | float) and cell == cell:
            return str(cell)
        # `[1, 2]` may be an interval, but a list of quoted texts is how a CSV cell holds several answers.
        is_list = self.kind == "csv" and isinstance(answers := parse_nested(cell), list)
        return answers if is_list and all(isinstance(answer, str) for answer in answers) else cell


@dataclass(frozen=True)
class Source:
    """An opened data file, folder or split."""

    label: str  # The file's path, or `dataset@split`.
    version: str  # A hash that changes when the content does.
    shards: Sequence[Shard]

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> tuple[Shard, int]:
        """Returns the shard that holds the row at `index`, and the row's index there."""
        number = bisect.bisect_right(self._starts, index) - 1
        return self.shards[number], index - self._starts[number]


def _decode_json(cell: Any, arrow_type: Any) -> Any:
    """Parses the parts of a cell that have Arrow's JSON type, which `datasets` uses for values of mixed types."""
    if isinstance(cell, str) and getattr(arrow_type, "extension_name", None) == _JSON_TYPE:
        return json.loads(cell)
    if isinstance(cell, list) and hasattr(arrow_type, "value_type"):
        return [_decode_json(item, arrow_type.value_type) for item in cell]
    if isinstance(cell, dict) and hasattr(arrow_type, "fields"):
        return {member.name: _decode_json(cell[member.name], member.type) for member in arrow_type.fields}
    return cell


def _label_name(label: Any, names: list[str]) -> Any:
    """Returns a `ClassLabel` index's name. `datasets` writes -1 for a row without a label."""
    if isinstance(label, list):
        return [name for item in label if (name := _label_name(item, names)) is not None]
    if not isinstance(label, int):
        return label
    if label >= len(names):
        raise BadRow(f"its label is {label}, but the column has {len(names)} class names")
    return names[label] if label >= 0 else None


def _media_column(name: str) -> str:
    """Returns the column that `datasets` makes of one in an image folder's metadata."""
    usual = {"file_name": "image", "file_names": "images"}
    return usual.get(name) or name.removesuffix("_file_name").removesuffix("_file_names")
