import json
import os
import re
import subprocess
import sys

import pytest

RATE = "actor_rollout_ref.actor.optim.lr"
REAL, NOISE = "is real", "within noise"


def right(count, rows=100):
    return [1] * count + [0] * (rows - count)


def checks(text):
    return re.findall(f"{REAL}|{NOISE}", text)


@pytest.fixture
def band(write_run):
    def write(rate, counts):
        return [
            write_run(f"{rate}_{seed}", {4: right(count)}, config={RATE: rate, "trainer.seed": seed})
            for seed, count in enumerate(counts)
        ]

    return write


def test_it_names_what_differs_and_leaves_the_runs_own_reports(write_run, report, parse, tmp_path):
    changes = {"versions.torch": "2.11", "commit": "def", "hardware.devices": ["A100"], "model.chat_template": "d"}
    changes["model.fingerprints"] = {"config.json": "2"}
    first = write_run("a", {4: right(50)})
    second = write_run("b", {4: right(70)}, config={RATE: 0.0, "trainer.experiment_name": "b"}, manifest=changes)
    text = report(first, second)
    settings, facts, aside = text.split("\n\n")[1:4]
    assert settings == f"Settings that differ:\n  {RATE}   A: 1e-06   B: 0.0"
    names = [line.split("   ")[0].strip() for line in facts.splitlines()[1:]]
    assert names == ["model fingerprint", "chat template", "commit", "versions.torch", "hardware.devices"]
    assert aside.endswith("trainer.default_local_dir, trainer.experiment_name")
    assert checks(text) == [REAL]
    assert "Accuracy 0.700 against 0.500, a gap of +0.200.\n  Of 100 shared rows, 20 scored higher and 0 lower" in text
    assert "does not cover training with another seed" in text
    assert list(tmp_path.rglob("*.html")) == [tmp_path / "comparison.html"]
    assert str(tmp_path / "comparison.html") in text
    page = parse((tmp_path / "comparison.html").read_text())
    assert checks(page.text) == [REAL] and f"{RATE} 1e-06 0.0" in page.text
    assert len(page.all("polyline")) == 2 * len(page.all("svg")) == 8
    assert "that run's own report" in report(first, second, "--out", first / "report.html", status=2)


@pytest.mark.parametrize(
    ("second", "finding", "remark"),
    [
        (right(50), NOISE, "0 scored higher and 0 lower"),
        (right(55), NOISE, "fewer than 6 rows that differ"),
        (right(56), REAL, "p = 0.031"),
        (right(56)[::-1], NOISE, "50 scored higher and 44 lower"),
    ],
)
def test_rows_are_paired(write_run, report, second, finding, remark):
    text = report(write_run("a", {4: right(50)}), write_run("b", {4: second}, config={RATE: 0.0}))
    assert checks(text) == [finding] and remark in text


def test_a_moved_and_renamed_file_is_the_same_data(write_run, report):
    first = write_run("a", {4: right(50)})
    moved = write_run("b", {4: {"other": right(50)[::-1]}}, file="/new/other.json", rows=range(99, -1, -1))
    text = report(first, moved)
    assert "Settings: the same." in text and "no effect on scores: data.val_files" in text
    assert "Of 100 shared rows, 0 scored higher and 0 lower" in text


def test_only_shared_rows_count_and_a_repeated_one_once(write_run, report):
    text = report(write_run("a", {4: right(0)}), write_run("b", {4: right(100)}, rows=[99, 100] * 50))
    assert "Of 1 shared row, 1 scored higher" in text and checks(text) == [NOISE]


def test_other_rows_at_the_same_path_are_not_paired(write_run, report):
    text = report(write_run("a", {4: right(0)}), write_run("b", {4: right(100)}, fingerprint="e" * 64))
    assert "data fingerprints   A: val.json ffffffffffff   B: val.json eeeeeeeeeeee" in text
    assert "share no validation rows" in text and not checks(text)


def test_a_run_without_validation_gets_no_verdict(write_run, report):
    text = report(write_run("a", {4: right(0)}), write_run("b", steps=0, config={RATE: 0.0}))
    assert "B has no validation results" in text and RATE in text and not checks(text)


def test_accuracy_is_not_held_against_a_reward(write_run, report):
    assert not checks(report(write_run("a", {4: right(0)}), write_run("b", {4: right(90)}, variable="reward")))


def test_runs_of_unequal_length_are_compared_at_their_ends_and_after_equal_training(write_run, report):
    start = write_run("start", {0: right(20)}, steps=0, config={"trainer.val_only": True})
    short = write_run("short", {0: right(20), 2: right(50)}, steps=3, config={RATE: 1.0})
    long = write_run("long", {0: right(20), 2: right(51), 4: right(80)})
    (short / "val_results/3.jsonl").write_text("")  # It was killed while it wrote this.
    text = report(short, long)
    assert "B at step 4 against A at step 2 on val: the gap is real" in text
    assert "B against A on val, at step 2: the gap is within noise" in text
    assert checks(report(start, long)) == [REAL]
    assert "Step 0 is before training" in report(start, write_run("untested", {0: right(20)}))


def test_many_sets_need_stronger_evidence(write_run, report):
    first, second = ({4: {"x": right(count), "y": right(0), "z": right(0)}} for count in (50, 56))
    text = report(write_run("a", first), write_run("b", second))
    assert checks(text) == [NOISE] * 3 and "p = 0.094" in text and "3 tests" in text


@pytest.mark.parametrize(("count", "do_differ"), [(52, False), (80, True)])
def test_two_seeds_are_a_band_whose_gap_is_noise(band, report, parse, tmp_path, count, do_differ):
    text = report(*band(0.1, [50, count]))
    assert "a band of 2 seeds" in text and checks(text) == [NOISE]
    assert ("These two models do differ" in text) == do_differ
    page = parse((tmp_path / "comparison.html").read_text())
    assert len(page.all("polyline")) == len(page.all("svg")) and len(page.all("polygon")) == 1


@pytest.mark.parametrize(
    "other", [{"config": {"trainer.seed": 1}}, {"config": {"trainer.seed": 2}, "manifest": {"commit": "def"}}]
)
def test_the_same_seed_or_other_code_makes_no_band(write_run, report, other):
    text = report(write_run("a", {4: right(50)}), write_run("b", {4: right(80)}, **other))
    assert "a band of" not in text and checks(text) == [REAL]


@pytest.mark.parametrize(
    ("first", "second", "finding"),
    [
        ([49, 50, 51], [64, 65, 66], REAL),
        ([30, 50, 70], [45, 65, 85], NOISE),
        ([50], [64, 65, 66], REAL),
        ([50], [45, 65, 85], NOISE),
        ([50, 50], [52, 52], NOISE),
    ],
)
def test_a_gap_must_exceed_the_spread_between_seeds(band, report, first, second, finding):
    text = report(*band(0.1, first), *band(0.2, second))
    assert checks(text) == [finding] and "spread between seeds" in text
    assert ("  trainer.seed" in text) == (len(first) != len(second))


def test_a_seed_that_died_early_does_not_hold_its_band_back(band, write_run, report):
    dead = write_run("dead", {2: right(10)}, steps=2, config={RATE: 0.2, "trainer.seed": 9})
    text = report(*band(0.1, [50]), dead, *band(0.2, [80, 81]))
    assert f"{dead} is left out at step 4" in text and "The seeds of B score 0.800, 0.810." in text


def test_failed_rewards_and_other_rewards_are_pointed_out(write_run, report):
    second = write_run("b", {4: [0]}, config={"reward.functions": ["math"]})
    file = second / "val_results/4.jsonl"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"failed": True}))
    text = report(write_run("a", {4: [1]}), second)
    assert "A reward failed on 1 row." in text and "Settings of the reward differ" in text


def test_a_sweeps_folder_stands_for_its_runs(write_run, report, tmp_path):
    for number, rate in ((0, 0.1), (2, 0.2), (10, 0.3)):
        write_run(f"sweep/{number}", {4: right(50 + 2 * number)}, config={RATE: rate})
    text = report(tmp_path / "sweep")
    assert f"{RATE}   A: 0.1   B: 0.2   C: 0.3" in text and checks(text) == [NOISE, REAL]


def test_a_terminal_that_lacks_a_letter_gets_its_code(write_run, tmp_path):
    words = [
        sys.executable,
        "-m",
        "trainer.report",
        write_run("a"),
        write_run("b", config={"data.system_prompt": "数"}),
    ]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"B: \u6570" in subprocess.check_output([*words, f"--out={tmp_path}/page.html"], env=environment)
