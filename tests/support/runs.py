"""Runs the product as a user would, and watches it from outside through PyTorch's hooks."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainer.main_ppo import main
from workers.models.group_model import GroupModel
from workers.models.policy import Policy

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout"))


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def code_blocks(page, language):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def load_weights(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return dict(model.named_parameters())


def as_arguments(settings):
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


def command(*arguments, prefix=(), python=sys.executable, **options):
    """`python -m trainer.main_ppo` in a process of its own."""
    words = [*prefix, python, "-m", "trainer.main_ppo", *arguments]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=1500, check=False, **options)


@dataclass
class Run:
    folder: Path
    status: int = 0
    gradients: list = field(default_factory=list)  # Per optimizer step, after clipping, by name.
    critic_gradients: list = field(default_factory=list)
    update_log_probs: list = field(default_factory=list)  # Per response of each update, padded.

    @property
    def metrics(self):
        return read_lines(self.folder / "metrics.jsonl")

    def rollouts(self, step=1):
        return read_lines(self.folder / "rollouts" / f"{step}.jsonl")

    def weights(self):
        return load_weights(self.folder / "final")


def run_inline(folder, settings):
    run, names = Run(folder), {}

    def after_forward(module, _, output):
        if isinstance(module, GroupModel):
            for name, weight in module.named_parameters():
                names[id(weight)] = name.removeprefix("model.").replace("value_head", "lm_head")
        if isinstance(module, Policy) and torch.is_grad_enabled():
            run.update_log_probs += output.log_probs.detach()

    def before_step(optimizer, *_):
        gradients = {names.get(id(weight)): weight.grad.clone() for weight in optimizer.param_groups[0]["params"]}
        (run.critic_gradients if "lm_head.bias" in gradients else run.gradients).append(gradients)

    folders = {"trainer.default_local_dir": folder, "trainer.rollout_data_dir": folder / "rollouts"}
    with (
        torch.nn.modules.module.register_module_forward_hook(after_forward),
        register_optimizer_step_pre_hook(before_step),
    ):
        run.status = main(as_arguments({"trainer.executor": "inline", "device": "cpu", **folders, **settings}))
    return run
