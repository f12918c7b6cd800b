"""The tracker client for SwanLab.

SwanLab keeps the first value that it gets for a step, so a resumed run adds only the steps that it lacks.
"""

import io
import shlex
from typing import Any

import swanlab
from PIL import Image

from trainer.tracking.messages import Entry, TrackerSetup


class Client:
    def __init__(self, setup: TrackerSetup) -> None:
        # The probes would describe this process and not the workers, and a git remote's URL may hold a token.
        probes = dict.fromkeys(("hardware", "runtime", "requirements", "conda", "git", "monitor"), False)
        self.run = swanlab.init(
            log_dir=str(setup.folder / "swanlab"),
            id=setup.run_id,
            resume="allow",
            project=setup.project,
            name=setup.name,
            config=setup.config,
            mode="offline" if setup.offline else None,
            on_online_error="raise",  # The driver says why, and starts again offline.
            settings=swanlab.Settings(
                interactive=False,
                probe=swanlab.Settings.Probe(**probes),
                terminal=swanlab.Settings.Terminal(proxy_type="none"),
            ),
        )
        self.location = self.run.url if self.run.mode == "online" else self.run.mode
        if self.run.mode == "offline":
            # Without the id, each upload would make a new run.
            self.location += (
                f"; `{shlex.join(['swanlab', 'sync', str(self.run.dir), '--id', setup.run_id])}` uploads it"
            )

    def log(self, entry: Entry) -> None:
        values: dict[str, Any] = dict(entry.metrics)
        for split, samples in entry.samples.items():
            values[f"{split}/generations"] = [swanlab.Text(sample.text, caption=sample.caption) for sample in samples]
            if images := [pair for sample in samples for pair in sample.captioned_images]:
                values[f"{split}/images"] = [
                    swanlab.Image(Image.open(io.BytesIO(image)), caption=caption) for image, caption in images
                ]
        self.run.log(values, step=entry.step)

    def finish(self, failed: bool) -> None:
        self.run.finish("crashed" if failed else "success", error="The run failed; see its log." if failed else None)
