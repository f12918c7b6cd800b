"""The tracker client for TensorBoard. It uses TensorBoard's own writer, to avoid importing PyTorch."""

import io
import json
import re
import time
from collections.abc import Iterator

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from trainer.tracking.messages import Entry, TrackedSample, TrackerSetup


class Client:
    def __init__(self, setup: TrackerSetup) -> None:
        folder = setup.folder / "tensorboard" / setup.run_id
        self.writer = EventFileWriter(str(folder))
        self.location = f"`tensorboard --logdir {folder}` shows it"
        # Readers forget what earlier files hold from this step on.
        self._write(setup.first_step, session_log=SessionLog(status=SessionLog.START))
        config = _verbatim("config", json.dumps(setup.config, indent=2, ensure_ascii=False))
        self._write(setup.first_step, summary=Summary(value=[config]))

    def log(self, entry: Entry) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in entry.metrics.items()]
        for split, samples in entry.samples.items():
            for number, sample in enumerate(samples):
                values += _sample_values(f"{split}/generations/{number}", sample)
        self._write(entry.step, summary=Summary(value=values))

    def finish(self, failed: bool) -> None:
        self.writer.close()

    def _write(self, step: int, **content: object) -> None:
        self.writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self.writer.flush()


def _sample_values(tag: str, sample: TrackedSample) -> Iterator[Summary.Value]:
    yield _verbatim(tag, sample.text)
    for number, png in enumerate(sample.images):
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png)
        yield Summary.Value(tag=f"{tag}/image/{number}", image=image)


def _verbatim(tag: str, text: str) -> Summary.Value:
    """Wraps text in a code block. As Markdown, `<think>` would vanish and an image's link would be fetched."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return text_pb(tag, f"{fence}\n{text}\n{fence}").value[0]
