"""The plan's verdict on a Megatron layout, against Megatron-Core's own."""

import functools
import random

import pytest

from conf.architectures import ARCHITECTURES
from tests.support.megatron_runs import needs_megatron
from tests.support.ranks import in_a_fork
from tests.support.runs import MODEL
from trainer.cli.compose import compose_runs
from trainer.layout.specs import SIZE_KEYS
from trainer.plan.layout_check import LayoutCheck
from trainer.plan.models import meta_models
from trainer.plan.results import CheckLog, CheckStatus

MODELS = ("qwen3vl_235b", "qwen3vl_30b", "qwen3vl_2b", "qwen25vl_7b", "qwen25vl_32b")


def draw(generator):
    model, ranks = generator.choice(MODELS), generator.choice((8, 16, 24, 32, 48, 64, 64, 128))
    sizes = {"tp": (1, 1, 2, 2, 3, 4, 4, 7, 8, 8), "pp": (1, 1, 2, 3, 4, 8), "cp": (1, 1, 1, 2)}
    sizes |= {
        "ep": (2, 3, 4, 8, 8, 16, 32) if ARCHITECTURES[model].experts else (1,) * 9 + (2,),
        "etp": (1, 1, 1, 2, 4),
    }
    return model, ranks, {name: generator.choice(choices) for name, choices in sizes.items()}


@functools.cache
def check_of(model):
    arguments = [f"model={model}", f"{MODEL}.path=/elsewhere", "device=gpu", "strategy=megatron", "rollout=native"]
    (config,) = compose_runs([*arguments, "trainer.n_gpus_per_node=8"])
    return LayoutCheck(config, meta_models(config, CheckLog(strict=False)), None)


def broken_rules(model, ranks, sizes):
    check = check_of(model)
    vars(check.config.trainer)["nnodes"] = ranks // 8  # The config is frozen.
    vars(check.config.actor_rollout_ref.actor.megatron).update(zip(SIZE_KEYS.values(), sizes.values(), strict=True))
    return [rule.text for rule in check.rules() if rule.status == CheckStatus.REFUSES]


@pytest.mark.slow
@needs_megatron
def test_200_seeded_layouts_and_the_235b_workloads():
    generator = random.Random(0)
    cases = [draw(generator) for _ in range(200)]
    cases += [("qwen3vl_235b", 64, {"tp": 4, "pp": 8, "cp": 1, "ep": 8, "etp": etp}) for etp in (1, 4)]
    job = [(vars(ARCHITECTURES[model]), *layout) for model, *layout in cases]
    objections = in_a_fork("tests.support.megatron_verdicts:objections", job)
    for (model, ranks, sizes), objection in zip(cases, objections, strict=True):
        # Context ranks exchange heads. Megatron leaves that rule to the attention kernel, which is ours.
        splits_heads = ARCHITECTURES[model].heads % (sizes["tp"] * sizes["cp"]) == 0
        broken = broken_rules(model, ranks, sizes)
        assert bool(broken) == bool(objection or not splits_heads), (model, ranks, sizes, broken, objection)
    assert 50 < objections.count(None) < 150
    assert objections[-2] is None and objections[-1]
