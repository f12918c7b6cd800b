"""Fills ms-swift's `<ref-object>` and `<bbox>` placeholders from a row's `objects` column."""

import re
from collections.abc import Callable
from typing import Any

from trainer.data.errors import BadRow
from trainer.data.images import image_size
from trainer.data.media import Media
from trainer.data.media_options import MediaOptions

PLACEHOLDER = re.compile("<ref-object>|<bbox>")
# Maps an image's height and width, and its options, to the model's coordinates of its bottom and right edges.
BoxExtent = Callable[[tuple[int, int], MediaOptions], tuple[int, int]]


def fill_objects(
    texts: list[str], objects: Any, images: list[tuple[Media, MediaOptions]], box_extent: BoxExtent
) -> list[str]:
    """Returns the texts with each placeholder replaced by the next name or box in `objects`.

    Boxes are converted to the model's coordinate system.
    """
    try:
        names, boxes = iter(objects.get("ref") or []), enumerate(objects.get("bbox") or [])
        kind, image_ids = objects.get("bbox_type") or "real", objects.get("image_id") or []
        if kind not in ("real", "norm1"):
            raise BadRow(f"objects.bbox_type is {kind}; make it real or norm1")

        def next_box() -> str:
            number, box = next(boxes)
            if len(box) not in (2, 4):
                raise BadRow(f"the box {box} is neither [x1, y1, x2, y2] nor [x, y]")
            image, options = images[image_ids[number] if number < len(image_ids) else 0]
            height, width = image_size(image)
            bottom, right = box_extent((height, width), options)
            scales = (right, bottom) if kind == "norm1" else (right / width, bottom / height)
            return str([round(value * scales[axis % 2]) for axis, value in enumerate(box)])

        filled = []
        for text in texts:
            filled.append(PLACEHOLDER.sub(lambda match: next_box() if match[0] == "<bbox>" else next(names), text))
        return filled
    except StopIteration:
        raise BadRow("there are more <ref-object> or <bbox> placeholders than entries in objects") from None
    except (AttributeError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise BadRow(f"objects must hold ref names, bbox numbers and the image_id of an image ({error})") from None
