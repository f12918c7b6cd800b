"""Validation with the pictures shuffled among rows."""

import numpy as np
import pytest

from tests.support.reading import rows_of
from tests.support.samples import noise, record, write_records
from trainer.data.prompts import PromptEncoder
from trainer.metrics.validation import RowResult, shuffled_image_metrics
from workers.object_ref import LocalRef


def test_only_the_pixels_change(check, tmp_path):
    records = [
        record("<image><image>Two", [noise(64, 96, 1), noise(96, 64, 2)]),
        record("<image>One", [noise(64, 96, 3)]),
        {**record("<video>Long"), "videos": [[noise(64, 64, seed) for seed in range(6)]]},
        {**record("<video>Short"), "videos": [[noise(96, 64, seed) for seed in (7, 8)]]},
    ]
    job = check(write_records(tmp_path / "rows.parquet", [{"videos": [], **own} for own in records]))
    two, one, long, short = rows_of(job.train_rows)
    for row, lender in ((two, one), (one, two), (long, short), (short, long)):
        own, swapped = job.encoder.encode(row, LocalRef), job.encoder.encode(row, LocalRef, lender)
        assert own.token_ids.equal(swapped.token_ids) and own.positions.equal(swapped.positions)
        assert {image.key for image in own.images}.isdisjoint(image.key for image in swapped.images)
    borrowed, lent = job.encoder.encode(one, LocalRef, two).images[0], job.encoder.encode(two, LocalRef).images[0]
    assert np.array_equal(borrowed.pixels.get(), lent.pixels.get())


def test_each_row_with_pictures_gets_anothers_of_its_set_and_the_same_each_time(train, tmp_path, monkeypatch):
    sources = ["a", "a", "a", "b", "b", "alone"]
    rows = [record("<image>?", [noise(64, 64, seed)], source=source) for seed, source in enumerate(sources)]
    loans, encode = [], PromptEncoder.encode

    def watched(self, row, share, lender=None):
        loans.extend([(row.number, lender.number)] if lender else [])
        return encode(self, row, share, lender)

    monkeypatch.setattr(PromptEncoder, "encode", watched)
    file = write_records(tmp_path / "val.parquet", [*rows, record("No picture", source="a")])
    run = train({"data.val_files": file, "trainer.val_shuffled_images": True, "trainer.test_freq": 1})
    assert sorted(loans[:5]) == sorted(loans[5:])
    assert sorted(row for row, _ in loans[:5]) == sorted(lender for _, lender in loans[:5]) == [0, 1, 2, 3, 4]
    assert all(row != lender and sources[row] == sources[lender] for row, lender in loans)
    for metrics in run.metrics:
        assert {name.split("/")[1] for name in metrics if name.endswith("image_gain")} == {"a", "b"}


def test_the_gain_is_paired_over_the_rows_that_were_shuffled():
    def results(scores):
        return [RowResult("set", row, "", "", [""], {"acc": [score]}, False) for row, score in scores.items()]

    metrics = shuffled_image_metrics(results({0: 1, 1: 1, 2: 0, 3: 1, 4: 0}), results({3: 0, 2: 0, 1: 1, 0: 0}))
    half = 1.959964 * (1 / 3) ** 0.5 / 2
    expected = {"shuffled_images": 0.25, "shuffled_images/rows": 4, "image_gain": 0.5}
    expected |= {"image_gain/ci_low": 0.5 - half, "image_gain/ci_high": 1}  # No gain in accuracy exceeds 1.
    assert metrics == pytest.approx({f"val-aux/set/acc/mean@1/{name}": value for name, value in expected.items()})
