from statistics import fmean

import pytest

from tests.support.runs import ROLLOUT, read_lines
from tests.support.samples import record, write_records


@pytest.fixture
def validation(tmp_path):
    rows = [record(f"Question {index}", source="odd" if index % 2 else "even") for index in range(5)]
    return {
        "data.val_files": write_records(tmp_path / "val.parquet", rows),
        "trainer.validation_data_dir": tmp_path / "val",
    }


def validated_steps(run):
    return [record["training/global_step"] for record in run.metrics if "val-core/odd/acc/mean@1" in record]


def test_when_it_runs(train, validation):
    three_steps = {**validation, "trainer.total_training_steps": None, "trainer.total_epochs": 3}
    assert validated_steps(train({**three_steps, "trainer.test_freq": 2})) == [0, 2, 3]
    run = train({**three_steps, "trainer.val_before_train": False})
    assert validated_steps(run) == []
    assert [(record["training/global_step"], record["training/epoch"]) for record in run.metrics] == [
        (1, 0),
        (2, 1),
        (3, 2),
    ]


def test_every_row_counts_under_its_source_whatever_the_batch_size(train, validation, tmp_path):
    sampled = {**validation, f"{ROLLOUT}.val_kwargs.n": 3, f"{ROLLOUT}.val_kwargs.do_sample": True}
    record = train({**sampled, "data.val_batch_size": 2}).metrics[0]
    lines = read_lines(tmp_path / "val" / "0.jsonl")
    assert [line["group"] for line in lines] == [row for row in range(5) for _ in range(3)]
    assert len({line["output"] for line in lines[:3]}) > 1
    for source, parity in (("even", 0), ("odd", 1)):
        expected = fmean(line["score"] for line in lines if line["row"] % 2 == parity)
        assert record[f"val-core/{source}/acc/mean@3"] == record[f"val-aux/{source}/reward/mean@3"] == expected
    assert train(sampled).metrics[0]["val-core/odd/acc/mean@3"] == record["val-core/odd/acc/mean@3"]


@pytest.mark.parametrize("narrowed", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 0}])
def test_its_own_sampling_settings(train, validation, narrowed):
    settings = {f"{ROLLOUT}.val_kwargs.{key}": value for key, value in {"do_sample": True, **narrowed}.items()}
    name = "val-core/even/acc/mean@1"
    assert train({**validation, **settings}).metrics[0][name] == train(validation).metrics[0][name]
