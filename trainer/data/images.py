"""Images as rows give them, and the one place that opens them."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps

# Encoded bytes, or the file that holds them.
ImageSource = bytes | Path

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height.


class BadRow(Exception):
    """What is wrong with one row. Whoever knows the row's file and number adds them."""


def image_source(cell: Any, data_folder: Path) -> ImageSource:
    """A relative path is tried beside the data file, then in the working folder."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path") or cell.get("image")
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        raise BadRow("an image is neither bytes nor a path")
    path = Path(cell.removeprefix("file://")).expanduser()
    return data_folder / path if (data_folder / path).exists() else path


def image_size(source: ImageSource) -> tuple[int, int]:
    """Height and width once upright, from the header alone."""
    with _opened(source) as image:
        # The base class's method: the PNG plugin's own decodes the picture to look for late chunks.
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.width, image.height) if turned else (image.height, image.width)


def decode_image(source: ImageSource) -> Image.Image:
    """Upright RGB, with any transparency over white."""
    with _opened(source) as image:
        upright = ImageOps.exif_transpose(image)
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")


@contextlib.contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        name = "an embedded image" if isinstance(source, bytes) else f"the image {source}"
        raise BadRow(f"cannot read {name} ({error})") from None
