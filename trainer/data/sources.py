"""Reads data files through `datasets`, memory-mapped, with images left encoded."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from conf.errors import Refusal


@dataclass(frozen=True)
class Source:
    path: str
    table: Any  # A `datasets` table.

    def __len__(self) -> int:
        return self.table.num_rows

    def record(self, index: int) -> dict[str, Any]:
        return self.table.fast_slice(index, 1).to_pylist()[0]


def open_source(path: str, key: str) -> Source:
    if not Path(path).is_file():
        raise Refusal(f"There is no file {path}. Point {key} at a parquet file.")
    datasets.disable_progress_bars()
    try:
        if pq.read_metadata(path).num_rows == 0:
            raise Refusal(f"{path} has no rows. Remove it from {key}.")
        # Not `load_dataset`, which reports each load to a server.
        return Source(path, datasets.Dataset.from_parquet(glob.escape(path)).data)
    except (OSError, pa.ArrowException, datasets.exceptions.DatasetsError) as error:
        raise Refusal(f"Cannot read {path} as parquet: {error.__cause__ or error} Fix it, or change {key}.") from None
