"""Times whole GRPO steps on Qwen3-VL-2B against TRL's, on one data file, with uneven images and response lengths."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from recipe.writing import write_problems
from scripts.benchmarks import trl_run
from scripts.benchmarks.peers import peer_command
from scripts.benchmarks.workloads import PROMPTS_PER_STEP, QUESTION, Workload, lookonce_command
from scripts.gpu_check.machine import Machine, expect
from scripts.gpu_check.published import architecture
from scripts.gpu_check.runner import Figures
from scripts.gpu_check.speed import TRAINING_GIB, uneven_case
from scripts.gpu_check.training import raising_failures
from tests.support.runs import FSDP, ROLLOUT, read_lines
from trainer.main_ppo import main as train

# TRL holds all of a step's activations at once, beside fp32 weights and AdamW. More should not fit in 80 GiB.
WORKLOAD = Workload(image_side=512, n=8, response_length=96, frozen_tower=True, on_gpu=True)
_FIGURES = {
    "step_s": "timing_s/step",
    "generate_s": "timing_s/gen",
    "update_s": "timing_s/update_actor",
    "response_length": "response_length/mean",
}


def beside_trl(machine: Machine, name: str) -> Iterator[Figures]:
    case, folder = uneven_case(machine, WORKLOAD, TRAINING_GIB, PROMPTS_PER_STEP), machine.scratch / name
    workload, steps, model, data = case.workload, 1 + case.repeats, folder / "model", folder / "rows.parquet"
    stop_tokens = range(0, architecture(machine, "qwen3vl_2b").vocabulary, workload.response_length // 2)
    _link_with_stop_tokens(model, case.model, list(stop_tokens))
    images = (image for batch in case.batches(0) for image in batch.images)
    write_problems(data, "noise", QUESTION, ((image, "x") for image in images))

    # Both sides run in this process, with the arguments of the benchmark's commands.
    arguments = lookonce_command(model, data, folder / "ours", workload, steps)[3:]
    arguments += ["trainer.executor=inline", f"{ROLLOUT}.ignore_eos=false", f"{FSDP}.mixed_precision.param_dtype=bf16"]
    with raising_failures():
        expect(train(arguments) == 0, "The run's arguments were refused. The log says why.")
    yield (ours := _means(folder / "ours"))
    machine.device.release_memory()
    machine.take_peak_gib()
    settings = json.loads(peer_command("trl_run", "", model, data, folder / "trl", workload, steps)[-1])
    trl_run.main(settings | {"uneven": True})
    theirs = _means(folder / "trl")
    yield {f"trl_{figure}": value for figure, value in theirs.items()}
    yield {"speed_up": theirs["step_s"] / ours["step_s"]}


def _link_with_stop_tokens(folder: Path, pretrained: Path, stop_tokens: list[int]) -> None:
    """Creates a model folder that links to the files of `pretrained`, but has the given stop tokens."""
    folder.mkdir(parents=True)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_tokens}))
    for file in pretrained.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)


def _means(run: Path) -> Figures:
    """Returns a run's mean figures over the steps after the first, which warms up."""
    records = read_lines(run / "metrics.jsonl")[1:]
    figures: Figures = {figure: mean(record[metric] for record in records) for figure, metric in _FIGURES.items()}
    return figures | {
        "peak_gib": max(record.get("actor/perf/max_memory_allocated_gb", 0) for record in records) or None
    }
