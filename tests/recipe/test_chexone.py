import importlib.util
import math

import pytest

from conf.errors import ConfigError
from recipe.chexone_qwen25vl_3b import radcliq, rewards
from tests.support.reading import group


def region(name, box):
    return f"<|ref|>{name}<|/ref|><|box|>{box}<|/box|>"


def test_the_format_needs_reasoning_and_exactly_one_box():
    texts = ("Clear. \\boxed{A}", "\\boxed{A}", "Clear. \\boxed{ }", "a \\boxed{A} \\boxed{A}", "a \\boxed{A")
    assert list(map(rewards.reasoned_box, texts)) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("box", "answer", "score"),
    [("(A) a mass, (C)", "(A)", 0.5), ("B. Edema", "B", 1), ("b", "B", 0), ("Yes", "Yes", 1), ("", "A", 0)],
)
def test_choice(box, answer, score):
    assert rewards.choice(f"x \\boxed{{{box}}}", answer, {"task_name": "View Classification"}) == score


def test_grounding():
    def score(box, answer=None):
        answer = answer or region("Nodule", "(0,0),(10,10)")
        return rewards.grounding(f"\\boxed{{{box}}}", answer, {"task_name": "Phrase Grounding"})

    assert score(region("nodule", "(5,0),(15,10)")) == pytest.approx(1 / 3)
    assert score(region("mass", "(0,0),(10,10)")) == 0.95
    assert score("(0,0),(10,10)") == score(region("nodule", "(0,0),(10,10)"), "No finding") == 0


def test_other_tasks_do_not_apply_and_unknown_ones_are_errors():
    assert rewards.choice("", "", {"task_name": "Findings Generation with Indication"}) is None
    assert rewards.grounding("", "", {"task_name": "Close-Ended VQA"}) is None
    with pytest.raises(ValueError, match="belongs to no family"):
        rewards.choice("", "", {"task_name": "Poetry"})


def test_the_radcliq_formula():
    assert radcliq.radcliq_reward(0.53792, 0.61757, 0.76479) == 1
    # One deviation above the mean on each measure.
    better = radcliq.radcliq_reward(0.53792 + 0.30283, 0.61757 + 0.22431, 0.76479 + 0.25394)
    assert better == pytest.approx(2 / (1 + math.exp(-1)))

    def annotation(*entities):
        keys = ("tokens", "label", "relations")
        return {"entities": {str(key): dict(zip(keys, entity, strict=True)) for key, entity in enumerate(entities)}}

    heart, large = ("heart", "ANAT-DP", []), ("enlarged", "OBS-DP", [["located_at", "0"]])
    assert radcliq.graph_f1(annotation(heart, large), annotation(heart, large, ("edema", "OBS-DA", []))) == 0.9
    assert radcliq.graph_f1(annotation(), annotation(heart)) == 0


@pytest.mark.skipif(bool(importlib.util.find_spec("radgraph")), reason="the extra is installed")
def test_radcliq_is_never_replaced_in_silence(pool):
    with pytest.raises(ConfigError, match="Cannot load RadCliQ's models"):
        pool({"reward": "chexone"})


@pytest.mark.slow
def test_the_whole_set_with_bertscore_standing_in(pool):
    started, report = pool({"reward": "chexone", "reward.kwargs.Report.metric": "bertscore"}), "No acute disease."
    scores = started.scores(
        group(
            [f"Clear lungs. \\boxed{{{report}}}", f"\\boxed{{{report}}}", report],
            report,
            task_name="Impression Generation",
        ),
        group(["Frontal. \\boxed{(A)}"], "(A) AP", task_name="View Classification"),
    )
    assert scores == pytest.approx([2, 0.95, 0, 2], abs=1e-4)
