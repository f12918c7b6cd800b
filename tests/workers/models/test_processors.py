"""What each family does with its processor and its published files: sizes, lengths, turns and names."""

import json
import shutil

import pytest
import safetensors.torch

from conf.errors import ConfigError
from tests.support.comparison import assert_run_equals_oracle
from tests.support.oracle import Oracle
from tests.support.reading import lengths_of, prompts_of
from tests.support.runs import MODEL
from tests.support.samples import RECORDS, VIDEO_RECORDS, noise, record, write_records
from tests.support.tiny_models import glm4v
from trainer.plan.prompt_preview import preview
from workers.models.loading.pretrained import PretrainedCheckpoint

SIZES = [(20, 20), (64, 64), (65, 129), (500, 37), (300, 299), (129, 400)]
IMAGES = [record("a\n<image>\nb", [noise(*size)]) for size in SIZES]


@pytest.fixture
def job_of(check, checkpoint, tmp_path):
    def job(family, rows, **data):
        changes = {f"data.{key}": value for key, value in data.items()} | {f"{MODEL}.path": checkpoint(family)}
        return check(write_records(tmp_path / "rows.parquet", rows), changes)

    return job


def areas(job):
    """The pixels that the tower gets for each row."""
    patch = job.pretrained.family.vision.patch_size
    return [sum(image.grid[1] * image.grid[2] * patch**2 for image in prompt.images) for prompt in prompts_of(job)]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tiny_internvl3", "tiny_glm4v", "tiny_qwen2vl", "tiny_smolvlm2"])
@pytest.mark.parametrize("max_pixels", [None, 7000])
def test_predicted_lengths_are_the_real_ones(job_of, family, max_pixels):
    job = job_of(family, [*RECORDS, *IMAGES], max_pixels=max_pixels)
    assert lengths_of(job) == list(map(len, prompts_of(job)))


@pytest.mark.parametrize("family", ["tiny_glm4v", pytest.param("tiny_qwen2vl", marks=pytest.mark.slow)])
def test_the_pixel_limits_are_areas(job_of, family):
    """GLM's processor counts an image as two frames."""
    squares = [record("<image>", [noise(side, side)]) for side in (30, 120, 500)]
    job = job_of(family, squares, min_pixels=80**2, max_pixels=150**2)
    assert areas(job) == [84**2, 112**2, 140**2]
    assert [job.encoder.resizer.resized((side, side)) for side in (30, 500)] == [(84, 84), (140, 140)]
    own_limit = job_of(family, [record("<image>", [{**noise(500, 500), "max_pixels": 150**2}])])
    assert areas(own_limit) == [140**2]


@pytest.mark.parametrize(
    ("limits", "tiles"),
    [
        ({}, [1, 5]),
        ({"max_pixels": 3 * 56**2 + 9}, [1, 4]),
        ({"max_pixels": 56**2}, [1, 1]),
        ({"min_pixels": 6 * 56**2}, [7, 7]),
    ],
)
def test_internvl_limits_its_tiles_and_adds_a_thumbnail(job_of, limits, tiles):
    job = job_of("tiny_internvl3", [record("<image>", [noise(*size)]) for size in ((56, 56), (400, 100))], **limits)
    assert areas(job) == [count * 56**2 for count in tiles]


def test_internvl_takes_no_less_than_a_tile(job_of):
    with pytest.raises(ConfigError, match=r"less than one tile\. Make it at least 3136"):
        job_of("tiny_internvl3", IMAGES, max_pixels=3135)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "row", "expected"),
    [
        ("tiny_internvl3", record("<image>", [noise(400, 100)]), "resized to 5 tiles of 56 x 56, 22 tokens"),
        ("tiny_smolvlm2", record("<image>", [noise(400, 100)]), "resized to 3 tiles of 64 x 64, 21 tokens"),
        ("tiny_glm4v", record("<image>", [noise(400, 100)]), "resized to 392 x 112, 56 tokens"),
        ("tiny_glm4v", VIDEO_RECORDS[3], "12 frames of 64 x 64, resized to 56 x 56, 24 tokens"),
    ],
)
def test_the_preview_has_the_sizes_that_the_model_gets(job_of, family, row, expected):
    job = job_of(family, [row])
    assert expected in "\n".join(preview(job.train_rows, job.encoder))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tiny_glm4v", "tiny_qwen2vl"])
def test_a_step_with_videos_equals_the_oracle(train, job_of, checkpoint, tmp_path, family):
    job = job_of(family, VIDEO_RECORDS)
    assert lengths_of(job) == list(map(len, prompts_of(job)))
    run = train({f"{MODEL}.path": checkpoint(family), "data.train_files": tmp_path / "rows.parquet"})
    assert_run_equals_oracle(run, Oracle(checkpoint(family), VIDEO_RECORDS))


@pytest.mark.slow
def test_glms_response_ends_with_the_next_roles_token(train, tmp_path):
    glm4v.write(folder := tmp_path / "model")
    run = train({f"{MODEL}.path": folder, "data.max_response_length": 150})
    tokenizer = PretrainedCheckpoint(str(folder)).load_processor(None, None).tokenizer
    ends = {tokenizer.decode(line["response_ids"][-1]) for line in run.rollouts() if len(line["response_ids"]) < 150}
    assert "<|user|>" in ends <= {"<|user|>", "<|observation|>", "<|endoftext|>"}


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(edit(config)))


def write_published_internvl(folder, plain):
    """Its head is not tied, and its config.json does not say so."""
    shutil.copytree(plain, folder)
    edit_config(folder, lambda config: {key: value for key, value in config.items() if key != "tie_word_embeddings"})
    names = safetensors.torch.load_file(folder / "model.safetensors").keys()
    assert {"language_model.lm_head.weight", "language_model.model.norm.weight"} <= names
    assert "vision_tower.embeddings.cls_token" in names


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("native", marks=pytest.mark.slow),
        pytest.param("vllm", marks=[pytest.mark.exhaustive, pytest.mark.backend("vllm")]),
    ],
)
def test_internvls_published_files_train_with_their_own_head(train, checkpoint, tmp_path, engine):
    write_published_internvl(tmp_path / "published", checkpoint("tiny_internvl3"))
    run = train({f"{MODEL}.path": tmp_path / "published", "rollout": engine})
    assert_run_equals_oracle(run, Oracle(checkpoint("tiny_internvl3"), RECORDS))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "internvl_chat"}, "name ends in -hf, such as OpenGVLab/InternVL3_5-8B-HF"),
        ({"text_config": {"model_type": "gpt_oss"}}, "has text_config.model_type=gpt_oss"),
        ({"vision_feature_layer": -4}, "has vision_feature_layer=-4"),
    ],
)
def test_other_kinds_of_internvl_are_refused(tmp_path, changes, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "internvl", **changes}))
    with pytest.raises(ConfigError, match=expected):
        PretrainedCheckpoint(str(tmp_path))
