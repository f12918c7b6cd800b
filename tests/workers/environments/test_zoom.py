import numpy as np
import pytest
from PIL import Image

from tests.support.turns import call, png, row_of, turn

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 400, 3), np.uint8))
THOUSANDTHS = (1000, 1000)


@pytest.fixture(scope="module")
def sandbox(start):
    return start(tools=["zoom"])


def zoom(sandbox, images=(NOISE,), extents=(THOUSANDTHS,), row=None, **arguments):
    row = row_of(sandbox, images, extents, **row or {})
    return sandbox.step(0, row, turn(call("image_zoom_in_tool", **arguments)))


@pytest.mark.parametrize(
    ("extent", "box", "pixels"),
    [
        (THOUSANDTHS, [250, 100, 750, 600], (100, 20, 300, 120)),
        ((100, 200), [50, 10, 150, 60.0], (100, 20, 300, 120)),  # The model saw the picture at half its size.
        (THOUSANDTHS, [-50, 500, 10**400, 1200], (0, 100, 400, 200)),
        ((200, 400), [100, 100, 114, 107], (79, 90, 135, 118)),  # It grows fourfold about its centre.
        ((200, 400), [393, 0, 400, 7], (372, 0, 400, 28)),
        ((200, 400), [0, 50, 100, 52], (0, 37, 400, 65)),
    ],
)
def test_the_crop_has_the_originals_pixels(sandbox, extent, box, pixels):
    result = zoom(sandbox, extents=[extent], bbox_2d=box, label="sign")
    crop, text = result.messages[0].parts
    assert crop == NOISE.crop(pixels) and text.endswith("(sign).")
    assert (result.calls[0].reward, result.calls[0].error) == (0, "")


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"bbox_2d": "0, 0, 9, 9"},
        {"bbox_2d": [0, 0, 9]},
        {"bbox_2d": [0, 0, 9, float("nan")]},
        {"bbox_2d": [500, 500, 100, 100]},
        {"bbox_2d": [1000, 0, 1500, 500]},
        {"bbox_2d": [0, 0, 1000, 10]},
        {"bbox_2d": [0, 0, 500, 500], "image_index": 1},
        {"bbox_2d": [0, 0, 500, 500], "image_index": -1},
    ],
)
def test_a_bad_box_is_told_and_penalized(sandbox, arguments):
    result = zoom(sandbox, **arguments)
    assert result.messages[0].parts == (f"Error: {result.calls[0].error}",)
    assert (result.calls[0].reward, result.done) == (-0.05, False)


def test_which_picture_is_cropped(sandbox):
    small, box = Image.new("RGB", (40, 40)), [0, 0, 50, 50]
    second = zoom(sandbox, [small, NOISE], [THOUSANDTHS, (100, 200)], bbox_2d=box, image_index=1)
    assert second.messages[0].parts[0] == NOISE.crop((0, 0, 100, 100))
    given = {"tools_kwargs": {"image_zoom_in_tool": {"create_kwargs": {"image": {"bytes": png(NOISE), "path": None}}}}}
    own = zoom(sandbox, [small], [(100, 100)], {"extra_info": given}, bbox_2d=box)
    assert own.messages[0].parts[0] == NOISE.crop((0, 0, 200, 100))
    assert zoom(sandbox, [], [], bbox_2d=box).calls[0].error == "There is no image to zoom in on."
