"""Runs the plan as a user would, with the hub out of reach."""

import functools
import re
from dataclasses import dataclass

from conf.architectures import ARCHITECTURES
from tests.support.runs import ACTOR, MODEL, RANKS, as_arguments
from trainer.cli.compose import compose_runs
from trainer.plan.__main__ import main
from trainer.plan.layout_check import LayoutCheck
from trainer.plan.models import AssumedPretrainedCheckpoint
from workers.models.loading.builder import ModelBuilder
from workers.models.loading.meta_model import MetaModel

NO_DATA = {"data.train_files": "/elsewhere/geo3k.parquet"}  # The default reward suits a file of this name.
_WITHOUT_NOTICES = {"trainer.save_freq": 10, "trainer.test_freq": 10}


@dataclass
class Plan:
    status: int
    out: str
    err: str

    def section(self, title):
        found = re.search(rf"^{title}.*\n((?:  .*\n?)+)", self.out, re.MULTILINE)
        return found[1] if found else ""

    @property
    def fixes(self):
        """The layouts that a refusal or a warning proposes, each as settings."""
        proposed = (self.err or self.section("Warnings")).partition("one line to the command:\n")[2]
        lines = re.findall(r"^ +((?:\S+=\S+ ?)+)$", proposed, re.MULTILINE)
        return [dict(word.split("=") for word in line.split()) for line in lines]

    @property
    def fullest(self):
        """GiB in the phase that takes most."""
        return max(map(float, re.findall(r" (\d+\.\d\d)$", self.section("Memory"), re.MULTILINE)))

    def memory(self, phase):
        """GiB by column."""
        numbers = re.search(rf"^  {phase}(.*)", self.section("Memory"), re.MULTILINE)[1].split()
        columns = ("weights", "gradients", "optimizer", "activations", "engine", "cache", "total")
        return dict(zip(columns, map(float, numbers), strict=True))


def run_plan(capsys, settings, *flags):
    capsys.readouterr()
    status = main([*as_arguments(_WITHOUT_NOTICES | settings), *flags])
    return Plan(status, *capsys.readouterr())


@functools.cache
def meta_model(name, freeze):
    (config,) = compose_runs([f"model={name}", "device=gpu", f"{MODEL}.freeze={freeze}"])
    pretrained = AssumedPretrainedCheckpoint(name, ARCHITECTURES[name])
    return MetaModel(ModelBuilder(config.actor_rollout_ref.model, 0, pretrained=pretrained))


def layout(changes, model="qwen3vl_2b"):
    settings = {"model": model, "device": "gpu", RANKS: 8, "trainer.device_memory_gb": 80, f"{ACTOR}.use_kl_loss": True}
    settings |= {"data.max_prompt_length": 1024, "data.max_response_length": 2048}
    (config,) = compose_runs(as_arguments(settings | changes))
    return LayoutCheck(config, {"actor": meta_model(model, changes.get(f"{MODEL}.freeze", "[]"))})
