"""What a program may have been written against, in any release. A later one only adds to these lists."""

import ast
import dataclasses
import json
import os
import pkgutil
from pathlib import Path

import pytest

from conf.schema import Config
from conf.setting import walk
from trainer.cli.overrides import canonical

ROOT = Path(__file__).parents[2]
RECORDED_CONFIGS = sorted(Path(__file__).parent.glob("*/config.json"))
NAMES = {
    "conf.algorithm_schema": "AlgorithmConfig",
    "conf.errors": "Refusal Unreachable",
    "conf.paths": "cache_dir create_once",
    "conf.schema": "ActorConfig ALIASES",
    "recipe.chexone_qwen25vl_3b.rewards": "reasoned_box choice grounding Report",
    "recipe.miniatures": (
        "geo3k_qwen3vl_2b geo3k_qwen3vl_30b geo3k_qwen3vl_235b chexone_qwen25vl_3b ui_qwen25vl_72b_lora"
    ),
    "recipe.quickstart.evaluate": "accuracies",
    "recipe.quickstart.pictures": "prepare",
    "recipe.quickstart.reward": "compute_score",
    "recipe.smoke.pictures": "prepare",
    "recipe.smoke.reward": "compute_score",
    "recipe.writing": "write_problems",
    "trainer.algorithms.advantages": "AdvantageInput",
    "trainer.algorithms.losses": "LossInput find_policy_loss",
    "trainer.export": "main",
    "trainer.main_ppo": "main",
    "trainer.migrate.__main__": "main",
    "trainer.plan.__main__": "main",
    "trainer.report.__main__": "main",
    "workers.models.attention": "AttentionLayout",
    "workers.models.tiny": "Shape write_random_checkpoint",
    "workers.reward.builtin.bertscore": "BertScore",
    "workers.reward.builtin.extraction": "BOX",
    "workers.reward.builtin.grounding": "iou",
}
# What users' estimators, losses and rewards read.
ATTRIBUTES = {
    "trainer.algorithms.advantages:AdvantageInput": "rewards mask group_size values baselines totals spread",
    "trainer.algorithms.losses:LossInput": "log_probs old_log_probs advantages mask ratio",
    "workers.reward.compat:Sample": "prompt response label metadata tokens response_length status",
}
REWARDS = "geo3k math accuracy boxed_format think_answer_format format multiple_choice box_iou ui_action bertscore"
EXTRAS = "vllm sglang npu megatron wandb swanlab tensorboard video bertscore radcliq"
SCRIPTS = "scripts/train.sh scripts/test.sh scripts/test_backends.sh scripts/fault_matrix.sh tests/cpu_backends.sh"
OPTIONS = {
    "trainer.export": "--dtype --base",
    "trainer.report.__main__": "--out",
    "scripts.benchmark": (
        "--steps --rounds --shape --swift --compile --memory --stock --gpu --scale --sharding --plan --data"
    ),
}


@pytest.mark.parametrize("module", NAMES)
def test_import_paths(module):
    assert [name for name in NAMES[module].split() if not hasattr(pkgutil.resolve_name(module), name)] == []


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_what_callbacks_read(path):
    kind = pkgutil.resolve_name(path)
    assert set(ATTRIBUTES[path].split()) <= {*dir(kind), *(member.name for member in dataclasses.fields(kind))}


@pytest.mark.parametrize("file", RECORDED_CONFIGS, ids=lambda file: file.parent.name)
def test_groups_keys_and_their_choices(file):
    recorded, keys = json.loads(file.read_text()), {key: member.metadata["rule"] for key, _, member in walk(Config())}
    for group, choices in recorded["groups"].items():
        folder = ROOT / ("recipe" if group == "recipe" else f"conf/{group}")
        assert set(choices) <= {own.stem for own in folder.glob("*.yaml")}
    for key, choices in recorded["keys"].items():
        allowed = keys[canonical(key)].choices
        assert not allowed or (choices and set(choices) <= set(allowed)), key
    assert all(canonical(alias) == canonical(key) for alias, key in recorded["aliases"].items())


def test_rewards_extras_scripts_and_pytest_options(pytestconfig):
    assert set(REWARDS.split()) <= pkgutil.resolve_name("workers.reward.registry:BUILT_IN").keys()
    keywords = (node for node in ast.walk(ast.parse((ROOT / "setup.py").read_text())) if isinstance(node, ast.keyword))
    extras = ast.literal_eval(next(node.value for node in keywords if node.arg == "extras_require"))
    assert set(EXTRAS.split()) <= extras.keys()
    assert all(os.access(ROOT / script, os.X_OK) for script in SCRIPTS.split())
    for module in ("benchmark_async", "benchmark_memory", "config_reference"):
        assert (ROOT / f"scripts/{module}.py").is_file()
    assert {"gpu", "npu", "ray"} <= vars(pytestconfig.option).keys()


@pytest.mark.parametrize("module", OPTIONS)
def test_commands_options(module, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [module, "--help"])
    main = pkgutil.resolve_name(f"{module}:main")
    with pytest.raises(SystemExit):
        main(*[["--help"]] * main.__code__.co_argcount)
    assert set(OPTIONS[module].split()) <= set(capsys.readouterr().out.split())
