"""Writes a recipe's generated problems as verl rows."""

import io
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def image_cell(image: Image.Image, name: str) -> dict[str, bytes | str]:
    """Returns an entry of a row's `images`, which holds the image as a PNG file called `name`."""
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return {"bytes": encoded.getvalue(), "path": name}


def write_problems(file: Path, data_source: str, question: str, problems: Iterable[tuple[Image.Image, str]]) -> None:
    """Writes a parquet file with one row for each pair of image and answer. Every row asks `question`."""
    rows = []
    for index, (image, answer) in enumerate(problems):
        rows.append(
            {
                "data_source": data_source,
                "prompt": [{"role": "user", "content": f"<image>{question}"}],
                "images": [image_cell(image, f"{index}.png")],
                "reward_model": {"style": "rule", "ground_truth": answer},
                "extra_info": {"index": index},
            }
        )
    pq.write_table(pa.Table.from_pylist(rows), file)
