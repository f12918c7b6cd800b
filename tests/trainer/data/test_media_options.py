"""Options inside an image or video entry. The expected sizes and frames are those of qwen-vl-utils 0.0.14."""

import av
import numpy as np
import pytest

from conf.data_schema import DataConfig
from conf.errors import ConfigError
from tests.support.reading import lengths_of, prompts_of, read_rows, rows_of, write_json_lines
from tests.support.runs import MODEL
from tests.support.samples import noise
from trainer.data.errors import BadRow
from trainer.data.videos import plan_clip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has an image of 320 x 256, and a video of that size with 40 frames in 4 seconds."""
    folder = tmp_path_factory.mktemp("media")
    (folder / "a.png").write_bytes(noise(320, 256)["bytes"])
    with av.open(folder / "a.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=320, height=256)
        for number in range(40):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((256, 320, 3), number, np.uint8))))
        container.mux(stream.encode())
    return folder


def write(folder, *rows):
    return write_json_lines(folder / "rows.jsonl", [{"problem": "Q", "answer": "7", **row} for row in rows])


def sizes_of(job):
    """The height and width of each of the tower's inputs, by row."""
    prompts, patch = prompts_of(job), job.pretrained.family.vision.patch_size
    assert job.train_rows.prompt_lengths.tolist() == lengths_of(job) == list(map(len, prompts))
    return [[(image.grid[1] * patch, image.grid[2] * patch) for image in prompt.images] for prompt in prompts]


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({"fps": 1}, [0, 13, 26, 39]),
        ({"fps": 0.1, "min_frames": 2}, [0, 39]),
        ({"fps": 0.1, "min_frames": 5}, [0, 8, 16, 23, 31, 39]),
        ({"max_frames": 5}, [0, 13, 26, 39]),
        ({"nframes": 2}, [0, 39]),
        ({"video_start": 2.05}, [21, 27, 33, 39]),
        ({"video_start": 0, "video_end": 0.5, "fps": 10}, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_which_frames_are_sampled(folder, options, frames):
    part = {"type": "video", "video": "a.mp4", **options}
    in_column, in_chat = read_rows(write(folder, {"videos": [part]}, {"prompt": [{"role": "user", "content": [part]}]}))
    assert in_column.videos == in_chat.videos
    assert list(plan_clip(in_chat.videos[0], DataConfig()).indices) == frames


def test_a_list_of_frames_takes_its_rate_and_a_limit(folder):
    (row,) = read_rows(write(folder, {"video": {"video": ["a.png"] * 7, "sample_fps": 0.5, "max_frames": 4}}))
    clip = plan_clip(row.videos[0], DataConfig())
    assert (clip.indices, clip.fps) == ((0, 2, 4, 6), 0.5)


def test_each_image_has_its_own_size_and_boxes_follow_it(check, checkpoint, folder):
    small = {"image": "a.png", "max_pixels": 10_000}
    exact = {"path": "a.png", "resized_height": 60, "resized_width": 280}
    part = {"type": "image_url", "image_url": {"url": "a.png"}, "min_pixels": 100_000}
    boxed = {"images": [small], "answer": "<bbox>", "objects": {"bbox": [[0, 0, 320, 256]]}}
    rows = [{"images": [small, "a.png", exact]}, {"prompt": [{"role": "user", "content": [part]}]}, boxed]
    job = check(write(folder, *rows), {f"{MODEL}.path": checkpoint("tiny_qwen25vl"), "data.max_pixels": 40_000})
    assert sizes_of(job) == [[(84, 84), (168, 196), (56, 280)], [(308, 364)], [(84, 84)]]
    assert rows_of(job.train_rows)[2].answer == "[0, 0, 84, 84]"


def test_each_video_has_its_own_size(check, folder):
    video = {"video": "a.mp4", "nframes": 2}
    sized = [{"max_pixels": 10_000, "min_pixels": 1024}, {"total_pixels": 30_000, "min_pixels": 1024}]
    sized += [{"resized_height": 64, "resized_width": 128}, {}]
    job = check(write(folder, {"videos": [video | options for options in sized]}, {"videos": [video]}))
    mixed, alone = sizes_of(job)
    assert mixed == [(64, 96), (128, 192), (64, 128), *alone]


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"max_pixel": 5000}, "no video option max_pixel; did you mean max_pixels"),
        ({"fps": 1, "nframes": 2}, "both fps and nframes"),
        ({"fps": "fast"}, "fps is 'fast'; make it a positive number"),
        ({"max_frames": -1}, "max_frames is -1"),
        ({"resized_width": 64}, "give both"),
        ({"min_pixels": 9000, "max_pixels": 5000}, "min_pixels is more than max_pixels"),
        ({"nframes": 42}, "more than the video's 40 frames"),
        ({"video_start": 5}, "leave under two frames of a video of 4 seconds"),
    ],
)
def test_options_that_cannot_hold(folder, entry, reason):
    with pytest.raises(BadRow, match=reason):
        plan_clip(read_rows(write(folder, {"video": {"video": "a.mp4", **entry}}))[0].videos[0], DataConfig())


def test_an_unknown_option_is_named(folder):
    (row,) = read_rows(write(folder, {"image": {"path": "a.png", "crop": [0, 0, 9, 9], "fps": None}}))
    assert [warning.partition(".")[0] for warning in row.warnings] == ["The image option crop has no effect"]


def test_a_family_with_fixed_tiles_refuses_a_size(check, checkpoint, folder):
    with pytest.raises(ConfigError, match="takes no size for one image"):
        file = write(folder, {"image": {"path": "a.png", "max_pixels": 5000}})
        check(file, {f"{MODEL}.path": checkpoint("tiny_smolvlm")})
