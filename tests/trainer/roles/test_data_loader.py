"""Rows on their way to the ranks, and those that turn out bad only there."""

import base64
import io
import itertools

import pytest
import torch
from PIL import Image, PngImagePlugin

from tests.support.runs import read_lines
from tests.support.samples import noise, record, write_records
from trainer.data.preprocessor import Preprocessor
from trainer.roles.data_loader import RowFailure, SkipLimit


def damaged():
    """Its header and its end are whole, so the check passes it."""
    content = bytearray(noise(64, 64)["bytes"])
    start = content.index(b"IDAT") + 4
    content[start : start + 40] = b"\xff" * 40
    return record("<image>?", [{"bytes": bytes(content), "path": None}])


def good(count):
    return [record("<image>?", [noise(64, 64, seed)]) for seed in range(count)]


@pytest.fixture
def in_order(tmp_path):
    return lambda rows: {
        "data.train_files": write_records(tmp_path / "rows.parquet", rows),
        "data.train_batch_size": 2,
        "data.shuffle": False,
    }


def test_a_rank_need_not_see_the_files_and_still_names_them(train, in_order, tmp_path, monkeypatch, capsys):
    files = [tmp_path / "good.png", tmp_path / "damaged.png"]
    for file, row in zip(files, [*good(1), damaged()], strict=True):
        file.write_bytes(row["images"][0]["bytes"])
    submit_here = Preprocessor.submit

    def submit(*arguments):
        for file in files:
            file.unlink()
        submit_here(*arguments)

    monkeypatch.setattr(Preprocessor, "submit", submit)
    train(in_order([record("<image>?", [str(file)]) for file in files]), status=1)
    assert f"row 1: cannot read the image {files[1]} (" in capsys.readouterr().err


def test_a_pictures_comment_stays_out_of_the_samples(train, in_order):
    notes, file = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text("comment", "private " * 9000)
    Image.new("RGB", (64, 64)).save(file, "PNG", pnginfo=notes)
    run = train(in_order([record("<image>?", [{"bytes": file.getvalue(), "path": None}])] * 2))
    (picture,) = read_lines(run.folder / "samples" / "1.jsonl")[0]["pictures"]
    assert b"private" not in base64.b64decode(picture)


def test_a_skipped_validation_row_lends_no_picture(train, tmp_path, caplog):
    file = write_records(tmp_path / "val.parquet", [*good(2), damaged()])
    validating = {"data.val_files": file, "trainer.val_only": True, "trainer.val_shuffled_images": True}
    run = train({**validating, "data.skip_bad_rows": True})
    assert caplog.text.count("Skipping") == caplog.text.count("row 2") == 1
    assert "val-aux/tests/acc/mean@1/image_gain" in run.metrics[0]


def test_a_round_of_skipped_rows_leaves_the_filters_mean_whole(train, in_order):
    filtered = {"algorithm.filter_groups.enable": True, "algorithm.filter_groups.metric": "score"}
    run = train({**in_order([damaged(), damaged(), *good(2)]), **filtered, "data.skip_bad_rows": True})
    assert run.metrics[0]["train/unfiltered_score/mean"] is not None


@pytest.mark.slow
def test_a_bad_row_past_the_end_costs_a_run_that_generates_ahead_nothing(train, in_order):
    ahead = {"trainer.v1.trainer_mode": "separate_async", "actor_rollout_ref.hybrid_engine": False}
    run = train({**in_order([*good(3), damaged()]), **ahead, "rollout_correction": "token_is", "trainer.save_freq": 1})
    assert (run.folder / "global_step_1").is_dir()


def test_the_decoding_threads_compute_alone_and_the_model_keeps_its_own(train, monkeypatch):
    counts, encode, before = set(), Preprocessor._encode, torch.get_num_threads()
    monkeypatch.setattr(Preprocessor, "_encode", lambda *own: counts.add(torch.get_num_threads()) or encode(*own))
    torch.set_num_threads(2)
    try:
        train()
        assert (counts, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_a_run_ends_when_most_rows_are_skipped(train, in_order, capsys):
    settings = {**in_order([*good(2), *[damaged()] * 4]), "data.skip_bad_rows": True, "trainer.total_training_steps": 3}
    assert len(train(settings, status=1).metrics) == 2
    assert "4 of the last 6 rows were skipped, which is over data.max_skipped_ratio=0.5" in capsys.readouterr().err
    assert len(train({**settings, "data.max_skipped_ratio": 0.7}).metrics) == 3


@pytest.mark.parametrize(("batch_size", "batches_allowed"), [(1, 10), (4, 2), (64, 0)])
def test_a_long_good_start_does_not_delay_the_end(batch_size, batches_allowed):
    limit, rows = SkipLimit(0.5, dataset_rows=10**6), map(str, itertools.count())
    for problem in [None] * 200 + ["gone"] * batches_allowed:
        limit.add_batch({next(rows): problem for _ in range(batch_size)})
    with pytest.raises(RowFailure, match="rows were skipped"):
        limit.add_batch({next(rows): "gone" for _ in range(batch_size)})
