import re

import av
import numpy as np
import pytest

from conf.errors import ConfigError
from tests.support.comparison import assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.reading import lengths_of, prompts_of, rows_of, write_json_lines
from tests.support.runs import MODEL
from tests.support.samples import noise, record, video, write_records
from trainer.data.videos import decode_clip, plan_clip
from workers.models.tiny import NAMES

ROWS = [
    {**record("<video>What moves?"), "videos": [video(4, 1.0)]},
    {**record("<video> or <image> or <video>?", [noise(60, 90)]), "videos": [video(5, 3.0), video(2, 2.0, (64, 130))]},
    {**record("<image>Still.", [noise(90, 60)]), "videos": []},
    {**record("<video>Slowly."), "videos": [video(6, 0.1)]},
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "freeze"), [*((name, ()) for name in NAMES), ("tiny_qwen25vl", ("vision",))])
def test_a_step_with_videos_equals_the_oracle(train, checkpoint, tmp_path, family, freeze):
    file = write_records(tmp_path / "rows.parquet", ROWS)
    run = train(
        {f"{MODEL}.path": checkpoint(family), "data.train_files": file, f"{MODEL}.freeze": f"[{','.join(freeze)}]"}
    )
    assert_run_equals_oracle(run, Oracle(checkpoint(family), ROWS, Settings(freeze=freeze)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tiny_qwen3vl", "tiny_qwen25vl"])
@pytest.mark.parametrize("max_pixels", [None, 4096])
def test_lengths_from_headers_and_the_pixel_limit(check, checkpoint, tmp_path, family, max_pixels):
    job = check(
        write_records(tmp_path / "rows.parquet", ROWS),
        {f"{MODEL}.path": checkpoint(family), "data.max_pixels": max_pixels},
    )
    prompts, patch = prompts_of(job), job.pretrained.family.vision.patch_size
    assert lengths_of(job) == list(map(len, prompts))
    _, height, width = prompts[0].images[0].grid
    assert (height * width * patch**2 <= 4096) == bool(max_pixels)


def test_another_column_name(check, tmp_path):
    renamed = {"clips" if name == "videos" else name: cell for name, cell in ROWS[0].items()}
    (usual,) = prompts_of(check(write_records(tmp_path / "usual.parquet", ROWS[:1])))
    (named,) = prompts_of(check(write_records(tmp_path / "named.parquet", [renamed]), {"data.video_key": "clips"}))
    assert named.image_mask.any()
    assert named.token_ids.tolist() == usual.token_ids.tolist()


def test_a_list_of_frames_keeps_its_rate(check, checkpoint, tmp_path):
    """The rate decides the timestamps. The oracle test above shows that engine and trainer agree on them."""
    file = write_records(
        tmp_path / "rows.parquet", [{**record("<video>"), "videos": [video(4, fps)]} for fps in (1.0, 4.0)]
    )
    job = check(file)
    texts = [job.encoder.decode(prompt.token_ids.tolist()) for prompt in prompts_of(job)]
    assert [re.findall(r"<(\S+) seconds>", text) for text in texts] == [["0.5", "2.5"], ["0.1", "0.6"]]
    prompts = prompts_of(check(file, {f"{MODEL}.path": checkpoint("tiny_qwen25vl")}))
    assert [np.ptp(prompt.positions[0, prompt.image_mask].numpy()) for prompt in prompts] == [8, 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_a_file_is_sampled_at_the_chosen_rate(check, tmp_path, name):
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=96, height=64)
        for number in range(31):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 96, 3), 8 * number, np.uint8))))
        container.mux(stream.encode())
    file = write_json_lines(tmp_path / "rows.jsonl", [{"problem": "<video>", "answer": "1", "video": name}])
    for settings, frames in (
        ({}, range(0, 31, 6)),
        ({"data.video_fps": 1}, [0, 15, 30]),
        ({"data.max_video_frames": 2}, [0, 30]),
    ):
        job = check(file, settings)
        (row,), (prompt,) = rows_of(job.train_rows), prompts_of(job)
        decoded = decode_clip(row.videos[0], plan_clip(row.videos[0], job.config.data))
        assert [frame.getpixel((9, 9))[1] / 8 for frame in decoded] == pytest.approx(list(frames), abs=0.45)
        assert lengths_of(job) == [len(prompt)]
    assert "<1.5 seconds>" in job.encoder.decode(prompt.token_ids.tolist())


def test_videos_that_cannot_be_used(check, checkpoint, tmp_path):
    (tmp_path / "junk.mp4").write_text("junk")
    with pytest.raises(ConfigError, match="row 0: cannot read the video"):
        check(write_json_lines(tmp_path / "rows.jsonl", [{"problem": "<video>", "answer": "1", "video": "junk.mp4"}]))
    with pytest.raises(ConfigError, match="reads no video"):
        check(write_records(tmp_path / "rows.parquet", ROWS), {f"{MODEL}.path": checkpoint("tiny_smolvlm")})
