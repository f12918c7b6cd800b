"""What the report shows of a reward's components, and what it says of them."""

import json
import random

import pytest

from tests.support.runs import code_blocks, read_lines


def ramp(first, last, steps, noise=0.0):
    chance = random.Random(f"{first} {last}")
    return [first + (last - first) * step / (steps - 1) + chance.gauss(0, noise) for step in range(steps)]


@pytest.fixture
def page_with(write_run, page_of):
    def page(accuracy, form, name="acc", weight=1, prefix="rewards/", total="critic/score/mean", suffix="/mean"):
        def metrics(step):
            right, formatted = accuracy[step - 1], form[step - 1]
            head = "val-core/set/" if prefix.startswith("val") else prefix
            return {
                total: right + weight * formatted,
                f"{head}{name}{suffix}": right,
                f"{prefix}format{suffix}": formatted,
            }

        return page_of(write_run(steps=len(accuracy), metrics=metrics))

    return page


def test_a_reward_that_rose_on_format_alone(page_with):
    page = page_with(ramp(0.21, 0.21, 10), ramp(0.33, 0.88, 10))
    assert code_blocks("reports.md", "text")[0].strip() in page.texts
    assert {"Reward: acc", "Reward: format"} <= set(page.texts)


@pytest.mark.parametrize(
    ("accuracy", "form", "options", "said"),
    [
        (ramp(0.21, 0.21, 2), ramp(0.33, 0.88, 2), {"name": "accuracy"}, "accuracy did not move"),
        (ramp(0.21, 0.22, 40), ramp(0.33, 0.88, 40), {"weight": 0.1}, "accuracy did not move"),
        (ramp(0.21, 0.21, 60, noise=0.05), ramp(0.33, 0.88, 60, noise=0.05), {}, "accuracy did not move"),
        (ramp(0.4, 0.2, 20), ramp(0.1, 0.9, 20), {}, "accuracy fell"),
        (ramp(0.2, 0.4, 60, noise=0.03), ramp(0.1, 0.9, 60), {}, None),
        (ramp(0.21, 0.21, 60, noise=0.05), ramp(0.9, 0.9, 60, noise=0.05), {}, None),
        (ramp(0.21, 0.21, 20), ramp(0.9, 0.3, 20), {}, None),
        (ramp(0.21, 0.21, 20), ramp(0.3, 0.9, 20), {"name": "brevity"}, None),
    ],
)
def test_it_is_said_only_if_the_reward_rose_and_accuracy_did_not(page_with, accuracy, form, options, said):
    text = page_with(accuracy, form, **options).text
    assert (said in text) if said else ("but accuracy" not in text)


def test_it_is_said_of_a_validation_set_too(page_with):
    names = {"prefix": "val-aux/set/", "total": "val-aux/set/reward/mean@1", "suffix": "/mean@1"}
    text = page_with([0.21, 0.21], [0.33, 0.88], **names).text
    assert "On set, the reward rose from 0.540 to 1.090, but accuracy did not move" in text


def test_a_lone_reward_is_drawn_once(write_run, page_of):
    metrics = dict.fromkeys(("critic/score/mean", "rewards/acc/mean", "rewards/math/mean"), 0.5)
    page = page_of(write_run(metrics=lambda _: metrics | {"rewards/tied_group_ratio": 0.25}))
    assert len(page.all("svg")) == 2 and "Tied groups" in page.texts


def test_a_response_shows_its_components_and_its_judges_text_as_text(write_run, page_of, group):
    sample = group(("failed", None), ("wrong", 0.5), ("right", 1))
    sample["responses"][1] |= {"components": {"<i>": 0, "format": 1}, "reasoning": {"judge": "<script>No.</script>"}}
    page = page_of(write_run(samples={4: [sample]}))
    shown = "1.000 right 0.500 wrong <i> 0.000 · format 1.000 Reasoning of judge <script>No.</script> left out failed"
    assert shown in page.text
    assert not page.all("script") and not page.all("i")


@pytest.mark.parametrize(
    ("scores", "recorded", "shown"),
    [
        ([0.5, 0.5] + [0] * 14, (-0.018, 0.143), "0.000 to 0.143"),
        ([0.875] + [1] * 7, (0.954, 1.015), "0.954 to 1.000"),
        ([-1, 1, 1], (-0.973, 1.64), "-0.973 to 1.640"),
    ],
)
def test_an_interval_that_the_first_release_recorded_is_cut_to_the_scores_range(
    write_run, page_of, scores, recorded, shown
):
    folder = write_run(scores={0: scores}, steps=0)
    (record,) = read_lines(folder / "metrics.jsonl")
    record["val-aux/val/acc/mean@1/ci_low"], record["val-aux/val/acc/mean@1/ci_high"] = recorded
    (folder / "metrics.jsonl").write_text(json.dumps(record))
    assert f"95%: {shown}" in page_of(folder).text
