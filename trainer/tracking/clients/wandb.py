"""The tracker client for Weights & Biases."""

import io
import os
import shlex

import wandb
from PIL import Image

from trainer.tracking.messages import STEP, Entry, TrackedSample, TrackerSetup

UPLOAD_TIMEOUT_S = 45  # Shorter than the driver's wait, so that the library still closes its file.


class Client:
    def __init__(self, setup: TrackerSetup) -> None:
        folder = setup.folder / "wandb"
        folder.mkdir(parents=True, exist_ok=True)
        # Tables wait here for `wandb sync`, which may run on another machine.
        os.environ.setdefault("WANDB_DATA_DIR", str(folder))
        settings = wandb.Settings(
            console="off",
            save_code=False,
            disable_git=True,  # A remote's URL may hold a token.
            # These would describe this process and not the workers, and may ask a cloud metadata address.
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            finish_timeout=UPLOAD_TIMEOUT_S,
            finish_timeout_raises=True,
        )
        self.run = wandb.init(
            dir=setup.folder,
            id=setup.run_id,
            resume="allow",
            project=setup.project,
            name=setup.name,
            group=setup.group,
            config=setup.config,
            mode="offline" if setup.offline else None,
            settings=settings,
        )
        self.location = f"offline; `wandb sync {shlex.quote(self.run.settings.sync_dir)}` uploads it"
        if not self.run.offline:
            self.location = self.run.url or "disabled"
        # W&B drops a row whose own step is not above the last, as after a resume from an older checkpoint.
        # So charts go by our step, and W&B's only ever rises. Offline it cannot tell us where it stood.
        self.run.define_metric("*", step_metric=STEP)
        self.counter = folder / f"next-row-{setup.run_id}"
        self.next_row = max(self.run.step, int(self.counter.read_text() or 0) if self.counter.exists() else 0)

    def log(self, entry: Entry) -> None:
        row = max(entry.step, self.next_row)
        self.next_row = row + 1
        self.counter.write_text(str(self.next_row))
        tables = {f"{split}/generations": _table(entry.step, samples) for split, samples in entry.samples.items()}
        self.run.log({**entry.metrics, **tables}, step=row, commit=True)

    def finish(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


def _table(step: int, samples: list[TrackedSample]) -> wandb.Table:
    table = wandb.Table(columns=["step", "row", "images", "prompt", "response", "answer", "score"])
    for sample in samples:
        images = [wandb.Image(Image.open(io.BytesIO(image))) for image in sample.images]
        table.add_data(step, sample.row, images or None, sample.prompt, sample.response, sample.answer, sample.score)
    return table
