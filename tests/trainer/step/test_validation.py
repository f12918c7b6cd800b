from statistics import fmean

import pytest

from tests.support.runs import ROLLOUT, read_lines
from tests.support.samples import record, write_records
from trainer.metrics.validation import RowResult, confidence_interval, validation_metrics


@pytest.fixture
def validation(tmp_path):
    rows = [record(f"Question {index}", source="odd" if index % 2 else "even") for index in range(5)]
    return {
        "data.val_files": write_records(tmp_path / "val.parquet", rows),
        "trainer.validation_data_dir": tmp_path / "val",
    }


def validated_steps(run):
    return [record["training/global_step"] for record in run.metrics if "val-core/odd/acc/mean@1" in record]


@pytest.mark.slow
def test_when_it_runs(train, validation):
    three_steps = {**validation, "trainer.total_training_steps": None, "trainer.total_epochs": 3}
    assert validated_steps(train({**three_steps, "trainer.test_freq": 2})) == [0, 2, 3]
    assert validated_steps(train(three_steps)) == [0, 3]
    run = train({**three_steps, "trainer.val_before_train": False})
    assert validated_steps(run) == []
    assert [(record["training/global_step"], record["training/epoch"]) for record in run.metrics] == [
        (1, 0),
        (2, 1),
        (3, 2),
    ]


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("narrowed", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 0}])
def test_its_own_sampling_settings(train, validation, narrowed):
    settings = {f"{ROLLOUT}.val_kwargs.{key}": value for key, value in {"do_sample": True, **narrowed}.items()}
    name = "val-core/even/acc/mean@1"
    assert train({**validation, **settings}).metrics[0][name] == train(validation).metrics[0][name]


def test_val_only_with_named_sets_and_its_own_length(train, validation, one_step):
    files = f"[quiz={validation['data.val_files']},pictures={one_step['data.train_files']}#3]"
    settings = {"data.val_files": files, "data.train_files": "/absent.parquet", "trainer.val_only": True}
    run = train({**validation, **settings, f"{ROLLOUT}.val_kwargs.max_response_length": 2, "algorithm": "ppo"})
    (record,) = run.metrics
    assert (record["val-aux/quiz/rows"], record["val-aux/pictures/rows"]) == (5, 3)
    assert (
        max(len(line["response_ids"]) for line in read_lines(validation["trainer.validation_data_dir"] / "0.jsonl"))
        == 2
    )
    results = read_lines(run.folder / "val_results" / "0.jsonl")
    assert [result["set"] for result in results] == ["quiz"] * 5 + ["pictures"] * 3
    assert record["val-core/quiz/acc/mean@1"] == fmean(result["values"]["acc"][0] for result in results[:5])
    assert not (run.folder / "final").exists()
    assert run.gradients == []


def test_mean_and_pass_at_k_with_intervals():
    accuracies = [[1, 0], [0, 0], [1, 1], [0, 1]]
    results = [RowResult("set", 0, "", "", ["", ""], {"acc": values, "reward": [2, 2]}, False) for values in accuracies]
    results.append(RowResult("set", 0, "", "", ["", ""], {"acc": [0, 0], "reward": [0, 0]}, failed=True))
    metrics = validation_metrics(results)
    assert (metrics["val-core/set/acc/mean@2"], metrics["val-core/set/acc/pass@2"]) == (0.4, 0.6)
    # The rows' means have deviation 0.41833; Wilson's interval for 3 of 5 is a textbook value.
    for statistic, interval in (("mean", (0.03333, 0.76667)), ("pass", (0.23072, 0.88238))):
        bounds = [metrics[f"val-aux/set/acc/{statistic}@2/ci_{side}"] for side in ("low", "high")]
        assert bounds == pytest.approx(interval, abs=1e-5)


@pytest.mark.parametrize(
    ("means", "interval"),
    [
        ([0.5, 0.5] + [0] * 14, (0, 0.14618)),
        ([0.875] + [1] * 7, (0.95375, 1)),
        ([0.1, 0.9], (0, 1)),
        ([0.25], (0, 1)),
        ([0] * 20, (0, 0.16113)),
        ([-1, 1, 1], (-0.97331, 1.63998)),  # These scores are not fractions, so nothing bounds their interval.
    ],
)
def test_the_interval_of_fractions_lies_from_0_to_1(means, interval):
    assert confidence_interval(means) == pytest.approx(interval, abs=1e-5)
