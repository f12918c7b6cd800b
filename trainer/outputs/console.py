"""The console output: a progress bar, and one line for each step."""

import contextlib
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Self

from tqdm import tqdm

from trainer.data.dataset import media_summary
from trainer.job import Job
from trainer.layout.placement import pool_shapes
from trainer.outputs.phases import BETWEEN_STEPS, IN_STEP
from trainer.outputs.progress import progress_bar

# Each column's label, metric and format. A step's line leaves out the metrics that it lacks.
_COLUMNS = (
    ("loss", "train/loss", "{:.4f}"),
    ("groups", "training/off_policy/trained_groups", "{:.0f}"),
    ("carried", "training/off_policy/carried_groups", "{:.0f}"),
    ("tied", "rewards/tied_group_ratio", "{:.0%}"),
    ("length", "response_length/mean", "{:.1f}"),
    ("turns", "num_turns/mean", "{:.1f}"),
    ("entropy", "actor/entropy", "{:.3f}"),
    ("kl", "actor/kl_loss", "{:.4f}"),
    ("distillation", "distillation/loss", "{:.4f}"),
    ("value loss", "critic/vf_loss", "{:.3g}"),
    ("grad", "actor/grad_norm", "{:.3g}"),
    ("lr", "actor/lr", "{:.2g}"),
    ("time", "timing_s/step", "{:.1f}s"),
)


class Console:
    """A context manager that prints a summary of the job, and then each step's main metrics."""

    def __init__(self, job: Job, folder: Path, first_step: int) -> None:
        self.total_steps = job.total_steps
        config = job.config
        self.shows_steps = "console" in config.trainer.logger
        self.step_seconds: list[float] = []  # Of each step so far, with its validation and checkpoint.
        self.contexts = contextlib.ExitStack()
        hidden = not self.shows_steps or config.trainer.val_only
        self.bar = self.contexts.enter_context(progress_bar("Training", self.total_steps, "step", first_step, hidden))
        ranks = ", ".join(f"{role} {shape.nodes} x {shape.per_node}" for role, shape in pool_shapes(config).items())
        verb = "Validating" if config.trainer.val_only else "Training"
        media = f" ({media_summary(job.train_rows, job.val_rows)})" * job.pretrained.family.reads_images
        batch = "rows" if config.algorithm.sft.enable else f"prompts x {config.actor_rollout_ref.rollout.n} responses"
        self.say(
            f"{verb} {config.actor_rollout_ref.model.path} on {config.trainer.device} ({ranks}): "
            f"{self.total_steps} steps of "
            f"{config.data.train_batch_size} {batch}, "
            f"{len(job.train_rows)} training and {len(job.val_rows)} validation rows{media}\n"
            f"Run folder: {folder}"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.contexts.close()

    def say(self, text: str) -> None:
        tqdm.write(text)
        sys.stdout.flush()

    def show_phase(self, phase: str) -> None:
        """Names the running phase, given by its `timing_s/` key, on the progress bar."""
        self.bar.set_postfix_str((IN_STEP | BETWEEN_STEPS).get(phase, ""))

    def show_groups(self, done: int, total: int) -> None:
        """Counts the generated groups on the progress bar, which shows them when it is next drawn."""
        self.bar.set_postfix_str(f"{IN_STEP['gen']}: {done}/{total} groups", refresh=False)

    def show(self, record: dict[str, float]) -> None:
        if not self.shows_steps:
            return
        step = int(record["training/global_step"])
        cells = [f"step {step:>{len(str(self.total_steps))}}/{self.total_steps}", *_reward_cells(record)]
        cells += [f"{label} {form.format(record[name])}" for label, name, form in _COLUMNS if name in record]
        if "timing_s/step" in record and step < self.total_steps:
            self.step_seconds.append(sum(record.get(f"timing_s/{phase}", 0) for phase in ("step", *BETWEEN_STEPS)))
            cells.append(f"ETA {tqdm.format_interval(fmean(self.step_seconds) * (self.total_steps - step))}")
        self.say(" | ".join([*cells, *_validation_cells(record)]))
        self.bar.update(step - self.bar.n)


def _reward_cells(record: dict[str, float]) -> Iterator[str]:
    if "critic/score/mean" in record:
        components = _matching(record, r"rewards/(.+)/mean")
        yield f"reward {_with_components(record['critic/score/mean'], components)}"
    if left_out := record.get("rewards/left_out"):
        yield f"left out {left_out:.0f}"


def _validation_cells(record: dict[str, float]) -> Iterator[str]:
    if "val/loss" in record:
        yield f"val loss {record['val/loss']:.4f}"
    for name, value in _matching(record, "val-core/(.+)").items():
        set_name, _, statistic = name.rsplit("/", 2)
        components = _matching(record, f"val-aux/{re.escape(set_name)}/([^/]+)/{statistic}")
        yield f"val {name} {_with_components(value, components)}"
    if left_out := sum(_matching(record, "val-aux/(.+)/left_out").values()):
        yield f"val left out {left_out:.0f}"


def _with_components(value: float, components: dict[str, float]) -> str:
    """Formats a score with its components in brackets, unless they all repeat it, as a lone plain reward's do."""
    if len(components) <= 2 and all(math.isclose(component, value) for component in components.values()):
        return f"{value:.3f}"
    return f"{value:.3f} ({', '.join(f'{name} {component:.3f}' for name, component in components.items())})"


def _matching(record: dict[str, float], pattern: str) -> dict[str, float]:
    """Returns the metrics whose names match the pattern, by the text of its first group."""
    return {match[1]: value for name, value in record.items() if (match := re.fullmatch(pattern, name, re.DOTALL))}
