import base64
import functools
import gc
import http.server
import threading
import time

import numpy as np
import pytest
from PIL import Image, ImageFile

from conf.errors import ConfigError
from tests.support.reading import prompts_of, write_json_lines
from tests.support.runs import ROLLOUT
from tests.support.samples import encoded, noise, record, write_records
from trainer.data.errors import BadRow
from trainer.data.images import decode_image, image_size
from workers.batch import VisionInput
from workers.cluster.worker_process import WorkerProcess


def test_a_sideways_photo_is_upright():
    """This test and the next four use files that a plain conversion to RGB gets wrong or cannot read."""
    exif, picture = Image.Exif(), Image.new("RGB", (40, 20), "black")
    exif[274] = 6
    picture.paste("white", (0, 0, 20, 20))  # The left half, which a quarter turn brings to the top.
    for kind in ("JPEG", "PNG", "TIFF", "WEBP"):
        upright = decode_image(encoded(picture, kind, exif=exif))
        assert image_size(encoded(picture, kind, exif=exif)) == (40, 20) == upright.size[::-1], kind
        assert upright.getpixel((10, 5))[0] > 200 > 50 > upright.getpixel((10, 35))[0]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_text_on_transparent_black_is_legible(mode):
    picture = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    picture.putpixel((1, 0), (0, 0, 0, 255))
    assert np.asarray(decode_image(encoded(picture.convert(mode)))).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("white", [65535, 4095, 255])
def test_a_16_bit_ramp_keeps_its_range(kind, white):
    ramp = Image.fromarray(np.linspace(0, white, 256).round().astype(np.uint16)[None])
    assert np.asarray(decode_image(encoded(ramp, kind)))[0, :, 0].tolist() == list(range(256))


@pytest.mark.parametrize(("mode", "kind"), [("L", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("RGB", "BMP"), ("1", "PNG")])
def test_other_modes(mode, kind):
    colour = (0, 0, 0) if mode == "1" else (102, 102, 102) if mode == "L" else (204, 51, 0)
    content = encoded(Image.new("RGB", (8, 6), colour).convert(mode), kind)
    assert image_size(content) == (6, 8)
    assert decode_image(content).getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_cut_off_file_is_found_before_training(kind):
    whole = encoded(decode_image(noise(90, 90)["bytes"]), kind)
    with pytest.raises(BadRow, match="cannot read"):
        image_size(whole[: len(whole) * 2 // 3])
    assert image_size(whole + b"what a phone appends") == (90, 90)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 20_000])
def test_past_the_pixel_limit_the_header_is_enough(side):
    with pytest.raises(BadRow, match="over the limit of 80,000,000 pixels"):
        image_size(b"P5 %d %d 255 " % (side, side))


@pytest.fixture
def server(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/slow.png":
                time.sleep(3)
            else:
                super().do_GET()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_every_way_to_give_an_image(check, server, tmp_path, monkeypatch):
    content = noise(70, 50)["bytes"]
    for name in ("data/pictures/图 1.png", "work/here.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path / "work")
    text = base64.b64encode(content).decode()
    cells = [
        "pictures/图 1.png",
        "pictures\\图 1.png",
        "here.png",
        {"path": "here.png"},
        f"file://{tmp_path}/work/here.png",
    ]
    cells += [
        text,
        base64.encodebytes(content).decode(),
        f"data:image/png;base64,{text}",
        f"{server}/data/pictures/图 1.png",
    ]
    rows = [{"problem": "<image>", "answer": "1", "image": cell} for cell in cells]
    parts = [{"type": "image_url", "image_url": {"url": "here.png"}}]
    rows.append({"messages": [{"role": "user", "content": parts}], "answer": "1"})
    prompts = prompts_of(check(write_json_lines(tmp_path / "data/rows.jsonl", rows)))
    assert len(prompts) == len(rows)
    assert len({prompt.images[0].key for prompt in prompts}) == 1


def test_downloads_that_fail(check, server, tmp_path):
    rows = [
        {"problem": "<image>", "answer": "1", "image": f"{server}/{name}"}
        for name in ("slow.png", "gone.png?key=hunter2")
    ]
    with pytest.raises(
        ConfigError, match=r"(?s)row 0: cannot download .*timed out.*row 1: .*gone.png \(HTTP Error 404"
    ):
        check(write_json_lines(tmp_path / "rows.jsonl", rows), {"data.download_timeout_s": 0.5})


@pytest.fixture
def pillow_calls(monkeypatch):
    """Counts Pillow's own calls, which still run."""
    calls = {"opened": 0, "decoded": 0}

    def counted(owner, name, kind):
        original = getattr(owner, name)

        def wrapper(*arguments, **keywords):
            calls[kind] += 1
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, wrapper)

    counted(Image, "open", "opened")
    counted(ImageFile.ImageFile, "load_prepare", "decoded")
    return calls


@pytest.mark.slow
def test_lengths_need_no_decoding_and_are_remembered(check, tmp_path, pillow_calls):
    """Decoding every image to filter by length would make a large dataset take hours to start."""
    (tmp_path / "a.jpg").write_bytes(encoded(Image.new("RGB", (100, 60)), "JPEG"))
    rows = [record("<image>", [{"bytes": None, "path": "a.jpg"} if row % 2 else noise(40, 64)]) for row in range(1999)]
    file = write_records(tmp_path / "rows.parquet", [*rows, record("<image>", [noise(256, 256)])])
    settings = {"data.max_prompt_length": 40, "data.filter_overlong_prompts": True}
    for _ in range(2):
        job = check(file, settings)
        assert (len(job.train_rows), pillow_calls) == (1999, {"opened": 2000, "decoded": 0})

    (tmp_path / "a.jpg").write_bytes(encoded(Image.new("RGB", (300, 300)), "JPEG"))
    assert len(check(file, settings).train_rows) == 1000
    assert len(check(file, {**settings, "data.max_pixels": 4096}).train_rows) == 2000


@pytest.mark.slow
@pytest.mark.parametrize(("n", "threads"), [(2, 0), (16, 2)])
def test_one_decode_and_one_copy_a_group_and_none_is_kept(train, tmp_path, pillow_calls, monkeypatch, n, threads):
    """A copy of the pixels for each response, or for each step, would fill the host's memory."""
    shared, alive, share = [], [], WorkerProcess.share

    def watched(self, pixels):
        shared.append((pixels.nbytes, threading.current_thread() is threading.main_thread()))
        if len(shared) in (5, 30):
            alive.append(sum(type(thing) is VisionInput for thing in gc.get_objects()))
        return share(self, pixels)

    monkeypatch.setattr(WorkerProcess, "share", watched)
    file = write_records(tmp_path / "rows.parquet", [record("<image>", [noise(64, 64)])])
    settings = {"data.train_batch_size": 1, "data.max_response_length": 1, "trainer.total_training_steps": 30}
    run = train({**settings, "data.train_files": file, f"{ROLLOUT}.n": n, "data.dataloader_num_workers": threads})
    assert pillow_calls["decoded"] == 30 + len(list((run.folder / "samples").iterdir())) == 30 + 11
    assert shared == [(16 * 1536, threads == 0)] * 30
    assert alive[1] <= alive[0] + 1
