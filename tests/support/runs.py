"""Runs the product as a user would, and watches it from outside through PyTorch's hooks."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Parameter
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.support.configs import compose_quickly
from tests.support.oracle import model_class, plain_name
from trainer.main_ppo import main
from trainer.roles.model_group import ModelWorkerGroup
from workers.models.packed_model import PackedModel

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout"))
FSDP = f"{ACTOR}.fsdp_config"
RANKS, SEQUENCE = "trainer.n_gpus_per_node", f"{FSDP}.ulysses_sequence_parallel_size"


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def code_blocks(page, language):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def load_weights(folder):
    model, report = model_class(folder).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return dict(model.named_parameters())


def as_arguments(settings):
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


def command(*arguments, prefix=(), python=sys.executable, **options):
    """`python -m trainer.main_ppo` in a process of its own."""
    words = [*prefix, python, "-m", "trainer.main_ppo", *arguments]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=1500, check=False, **options)


def lookonce(folder, prelude=""):
    """Returns the words that start a script like the one that pip writes for the `lookonce` command."""
    (script := folder / "bin" / "lookonce").parent.mkdir(exist_ok=True)
    script.write_text(f"import sys\nfrom trainer.cli.main import main\n{prelude}\nsys.exit(main())")
    return [sys.executable, str(script)]


@dataclass
class Run:
    folder: Path
    status: int = 0
    gradients: list = field(default_factory=list)  # Per optimizer step, after clipping, by name.
    critic_gradients: list = field(default_factory=list)
    update_log_probs: list = field(default_factory=list)  # Per response of each update.
    has_ray_option: bool = False  # `pytest --ray` moved its ranks out of sight.

    @property
    def metrics(self):
        return read_lines(self.folder / "metrics.jsonl")

    def rollouts(self, step=1):
        return read_lines(self.folder / "rollouts" / f"{step}.jsonl")

    def weights(self):
        return load_weights(self.folder / "final")


def stopped_after(step, unbroken, folder):
    """Returns a copy of a run as it would be had it been killed after saving this step."""
    shutil.copytree(unbroken.folder, folder)
    for later in [folder / "final", *(own for own in folder.glob("global_step_*") if int(own.name[12:]) > step)]:
        shutil.rmtree(later)
    return Run(folder)


@contextlib.contextmanager
def watching_gradients():
    """The whole gradient at each optimizer step in this process, by name."""
    names, steps = {}, []

    def before_forward(module, _):
        if isinstance(module, PackedModel):
            for name, weight in module.named_parameters():
                names[id(weight)] = plain_name(name.removeprefix("model.").replace("value_head", "lm_head"))

    def before_step(optimizer, *_):
        if not any(isinstance(weight, Parameter) for weight in optimizer.param_groups[0]["params"]):
            return  # Megatron's flat shards; those tests read gradients from checkpoints.
        steps.append({})
        for weight in optimizer.param_groups[0]["params"]:
            gradient = (
                weight.grad.to(weight.device_mesh.device_type).full_tensor()
                if isinstance(weight, DTensor)
                else weight.grad
            )
            steps[-1][names.get(id(weight))] = gradient.to("cpu", copy=True)

    with register_module_forward_pre_hook(before_forward), register_optimizer_step_pre_hook(before_step):
        yield steps


def run_in_process(folder, settings, gradients):
    """`gradients` is filled while the driver runs here."""
    run, update = Run(folder), ModelWorkerGroup.update

    def watched(group, *arguments):
        result = update(group, *arguments)
        run.update_log_probs += [] if group.spec.is_critic else [torch.tensor(output[0]) for output in result.outputs]
        return result

    folders = {"trainer.default_local_dir": folder, "trainer.rollout_data_dir": folder / "rollouts"}
    with (
        mock.patch.object(ModelWorkerGroup, "update", watched),
        mock.patch("trainer.main_ppo.compose_runs", compose_quickly),
    ):
        run.status = main(as_arguments({"device": "cpu", **folders, **settings}))
    for step in gradients:
        (run.critic_gradients if "lm_head.bias" in step else run.gradients).append(step)
    return run


def run_inline(folder, settings):
    with watching_gradients() as gradients:
        return run_in_process(folder, {"trainer.executor": "inline", **settings}, gradients)
