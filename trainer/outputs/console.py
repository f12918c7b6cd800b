"""The console output: a progress bar, and one line for each step."""

import sys
from pathlib import Path
from typing import Self

from tqdm import tqdm

from trainer.data.dataset import media_summary
from trainer.job import Job
from trainer.layout.placement import pool_shapes

# Each column's label, metric and format. A step's line leaves out the metrics that it lacks.
_COLUMNS = (
    ("reward", "critic/score/mean", "{:.3f}"),
    ("length", "response_length/mean", "{:.1f}"),
    ("entropy", "actor/entropy", "{:.3f}"),
    ("kl", "actor/kl_loss", "{:.4f}"),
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
        # `disable=None` draws the bar on a terminal only, which keeps log files readable.
        hidden = None if self.shows_steps else True
        self.bar = tqdm(initial=first_step, total=self.total_steps, unit="step", leave=False, disable=hidden)
        ranks = ", ".join(f"{role} {shape.nodes} x {shape.per_node}" for role, shape in pool_shapes(config).items())
        verb = "Validating" if config.trainer.val_only else "Training"
        self.say(
            f"{verb} {config.actor_rollout_ref.model.path} on {config.trainer.device} ({ranks}): "
            f"{self.total_steps} steps of "
            f"{config.data.train_batch_size} prompts x {config.actor_rollout_ref.rollout.n} responses, "
            f"{len(job.train_rows)} training and {len(job.val_rows)} validation rows "
            f"({media_summary(job.train_rows, job.val_rows)})\n"
            f"Run folder: {folder}"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def say(self, text: str) -> None:
        tqdm.write(text)
        sys.stdout.flush()

    def show(self, record: dict[str, float]) -> None:
        if not self.shows_steps:
            return
        step = int(record["training/global_step"])
        cells = [f"step {step:>{len(str(self.total_steps))}}/{self.total_steps}"]
        cells += [f"{label} {form.format(record[name])}" for label, name, form in _COLUMNS if name in record]
        cells += [
            f"val {name.removeprefix('val-core/')} {value:.3f}"
            for name, value in record.items()
            if name.startswith("val-core/")
        ]
        self.say(" | ".join(cells))
        self.bar.update(step - self.bar.n)
