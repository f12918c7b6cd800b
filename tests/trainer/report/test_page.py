import json
import math
import subprocess
import sys

import pytest

from trainer.report.charts import BOTTOM, LEFT, RIGHT, TOP, Point, Series, draw


def corners(shape):
    return [tuple(map(float, corner.split(","))) for corner in shape["points"].split()]


def test_the_figures_are_the_runs(write_run, page_of):
    page = page_of(write_run(scores={0: [1] * 20 + [0] * 80, 4: [1] * 55 + [0] * 45}))
    assert "Accuracy: val 0.550 from 0.200; 95%: 0.452 to 0.644" in page.text
    assert "Reward 0.400 from 0.100 Time 44.0 s 4 steps of 10.0 s" in page.text
    assert "Generation 24.0 s 55% Actor update 12.0 s 27% Rest of the step 4.0 s 9% Validation 4.0 s 9%" in page.text
    for fact in ("versions.torch 2.14.1", "hardware.devices 8 x H100", "actor_rollout_ref.rollout.n 5"):
        assert fact in page.text
    assert len(page.all("polygon")) == 1
    assert "looking" not in page.text


def test_a_point_lies_at_its_ticks():
    chart = draw("", "", [Series("", 0, [Point(1, 0.25, 0.2, 0.3), Point(10, 0.6, 0.6, 0.6)])])
    x, y = ({label: place for place, label in axis.ticks} for axis in (chart.x, chart.y))
    assert chart.traces[0].dots[1][:2] == (x["10"], y["0.6"]) == (RIGHT, TOP)
    assert (x["0"], y["0.2"]) == (LEFT, BOTTOM)


@pytest.mark.parametrize(
    "values", [[0, 0], [3, 3], [-2, -2], [1e-9, 3e-9], [1e-320, 0], [-1e99, 1e99], [1, 1 + 1e-12], [2e6, 2.1e6], [0.5]]
)
def test_any_range_has_distinct_ticks_and_stays_in_the_frame(values):
    chart = draw("", "", [Series("", 0, [Point(step, own, own, own) for step, own in enumerate(values)])])
    labels = [label for _, label in chart.y.ticks]
    assert 2 <= len(labels) == len(set(labels)) <= 7
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y, _ in chart.traces[0].dots)


@pytest.mark.parametrize(
    ("rows", "low", "answer"), [(50, 0.3, "Yes"), (50, -0.1, "No sign of it"), (4, 0.3, "Too few")]
)
def test_is_it_looking(write_run, page_of, rows, low, answer):
    numbers = {"shuffled_images": 0.25, "image_gain": 0.75, "image_gain/ci_low": low, "image_gain/ci_high": 0.9}
    numbers["shuffled_images/rows"] = rows
    metrics = {f"val-aux/val/acc/mean@1/{name}": value for name, value in numbers.items()}
    page = page_of(write_run(scores={1: [1] * 50}, steps=1, metrics=lambda _: metrics))
    assert f"Is it looking? {answer}" in page.text
    assert f"0.250 +0.750 {low:.3f} to 0.900" in page.text
    assert "shuffled" in page.texts


def test_a_group_shows_equal_responses_once_and_the_best_first(write_run, page_of, group):
    samples = {1: [group(("early", 0))], 4: [group(("six", 0), ("seven", 1), ("six", 0))], 9: [group(("stale", 0))]}
    page = page_of(write_run(samples=samples))
    assert "Step 4 How many? Row 3 · answer 7 1.000 seven 0.000 six \xd72 Step 1" in page.text
    assert len(page.all("img")) == 2
    assert "stale" not in page.text


def test_a_long_run_gives_a_small_page_that_keeps_a_spike(write_run, page_of, group):
    responses = [(f"{number} {'word ' * 2000} the end", number) for number in range(40)]
    samples = {step: [group(*responses)] * 5 for step in range(5000, 50_001, 5000)}
    folder = write_run(steps=50_000, metrics=lambda step: {"actor/entropy": 9.0 * (step == 31_337)}, samples=samples)
    page = page_of(folder)
    assert (folder / "report.html").stat().st_size < 2e6
    assert all("wide" in card["class"] for card in page.all("article"))
    (line,), (band,) = page.all("polyline"), page.all("polygon")
    assert len(corners(line)) == 200
    assert min(y for _, y in corners(band)) < TOP + 20 < BOTTOM - 5 < min(y for _, y in corners(line))
    for part in ("Step 50000", "Step 5000 ", "the end", "Not shown: 24 responses"):
        assert part in page.text


def test_a_killed_run(write_run, page_of, group):
    folder = write_run(config={"trainer.total_training_steps": 9}, samples={3: [group(("kept", 1)), group()]})
    for file in (folder / "metrics.jsonl", folder / "samples/3.jsonl"):
        file.write_bytes(file.read_bytes()[:-20])
    text = page_of(folder).text
    for part in ("step 3 of 9", "metrics.jsonl, as cut short or damaged: line 4.", "samples/3.jsonl", "kept"):
        assert part in text


def test_a_step_that_was_taken_again_counts_once(write_run, page_of):
    folder = write_run(manifest={"resumed_from": "/old/global_step_3"})
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({"training/global_step": 4, "critic/score/mean": 0.9, "timing_s/step": 10}), file=file)
    text = page_of(folder).text
    assert "resumed from /old/global_step_3" in text and "Reward 0.900" in text and "4 steps of 10.0 s" in text


def test_numbers_that_are_not_finite_are_counted_and_not_drawn(write_run, page_of, group):
    values = {1: 0.5, 2: None, 3: math.inf, 4: math.nan}
    folder = write_run(
        scores={4: [0.5]},
        metrics=lambda step: {"critic/score/mean": values[step], "actor/entropy": None, "timing_s/step": None},
        samples={4: [group(("unscored", math.nan))]},
    )
    page = page_of(folder)
    assert "not finite at 3 steps" in page.text and "n/a unscored" in page.text
    assert [len(corners(line)) for line in page.all("polyline")] == [1, 1]


@pytest.mark.parametrize(
    ("run", "shown", "charts"),
    [
        ({"steps": 0}, "The run has recorded no step.", 0),
        ({"steps": 1}, "Reward 0.100 of the only step", 3),
        ({"steps": 0, "scores": {0: [1, 0]}, "config": {"trainer.val_only": True}}, "validation only", 1),
        ({"steps": 0, "scores": {0: [0.5, 0.7]}, "variable": "reward"}, "Validation reward: val 0.600", 1),
        ({"steps": 0, "scores": {0: {f"a/{number}": [1] for number in range(40)}}}, "a/39", 12),
    ],
)
def test_a_run_that_lacks_parts(write_run, page_of, tmp_path, run, shown, charts):
    folder = write_run(**run).rename(tmp_path / "moved")
    if not (folder / "metrics.jsonl").stat().st_size:
        (folder / "metrics.jsonl").unlink()
    page = page_of(folder)
    assert shown in page.text
    assert len(page.all("svg")) == charts


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("manifest.json", None, "has no manifest.json. Name a run's"),
        ("manifest.json", '{"format_version": 2}', "format version 2, and this LookOnce reads 1. Upgrade"),
        ("manifest.json", '{"format_version": 1, "data": 3}', "fingerprints"),
        ("manifest.json", '{"format_', "Cannot read"),
        ("manifest.json", "[]", "holds no keys"),
        ("config.yaml", None, "Cannot read"),
        ("config.yaml", "a: [", "Cannot read"),
    ],
)
def test_a_folder_that_cannot_be_read(write_run, report, name, content, cause):
    folder = write_run()
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    assert cause in report(folder, status=2)
    assert not (folder / "report.html").exists()


def test_where_the_page_goes(write_run, report, tmp_path):
    folder = write_run()
    assert "There is no folder" in report(tmp_path / "typo", status=2)
    assert "Name another file with --out" in report(folder, "--out", tmp_path / "no/page.html", status=2)
    assert "ends in .html" in report(folder, "--out", folder / "metrics.jsonl", status=2)
    assert str(tmp_path / "page.html") in report(folder, "--out", "page.html")
    assert sorted(file.name for file in tmp_path.rglob("*.html*")) == ["page.html"]


def test_it_needs_no_heavy_library(write_run):
    program = (
        "import sys, pathlib; from trainer.report.page import write_report; write_report(pathlib.Path(sys.argv[1])); "
        "print({'torch', 'transformers', 'ray', 'datasets', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, write_run()], text=True) == "set()\n"
