"""Reads the sizes and pixels of a row's images. No other module opens them."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from trainer.data.errors import BadRow
from trainer.data.media import Media, describe, open_media

MAX_PIXELS = 80_000_000
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height.
# The last bytes of a complete file, by format. WebP needs none, because its header check detects truncation.
_ENDINGS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "GIF": b"\x00;", "WEBP": b""}
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")


def image_size(media: Media) -> tuple[int, int]:
    """Returns an image's height and width after EXIF rotation.

    It reads only the header, unless the file may be truncated: then it decodes the image to find out.
    """
    with _opened(media) as (image, stream):
        # Pillow reports a TIFF's size already rotated.
        may_be_rotated = image.format != "TIFF" and image.info.keys() & {"exif", "xmp", "XML:com.adobe.xmp"}
        # The PNG plugin's getexif decodes the image, so the base class's is called.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation) if may_be_rotated else None
        size = (image.width, image.height) if orientation in _QUARTER_TURNS else (image.height, image.width)
        ending = _ENDINGS.get(image.format or "")
        stream.seek(-len(ending or b""), os.SEEK_END)
        if stream.read() != ending:
            image.load()
        return size


def decode_image(media: Media) -> Image.Image:
    """Decodes an image to 8-bit RGB, with EXIF rotation applied and transparency composited over white."""
    with _opened(media) as (image, _):
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            upright = _to_eight_bits(upright)
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Rescales a 16-bit, 32-bit or floating-point image to 8 bits, where Pillow would clip it at 255.

    X-rays often use 10 to 14 of their 16 bits, so white is the largest value that the bits in use can hold.
    """
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    values -= min(values.min(), 0)
    brightest = float(values.max())
    white = 1 if image.mode == "F" and brightest <= 1 else 2 ** max(int(brightest).bit_length(), 8) - 1
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


@contextlib.contextmanager
def _opened(media: Media) -> Iterator[tuple[Image.Image, BinaryIO]]:
    """Opens an image without decoding it, and turns any failure to read it into BadRow."""
    name = describe(media, "image")
    try:
        with open_media(media) as stream, Image.open(stream, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image, stream
    except Image.DecompressionBombError:
        raise BadRow(f"{name} is over the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        raise BadRow(f"cannot read {name} (it is none of {', '.join(_FORMATS)})") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadRow(f"cannot read {name} ({error})") from None
