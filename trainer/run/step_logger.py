"""Sends a step's metrics to `metrics.jsonl`, the console and the trackers."""

from conf.data_schema import DataConfig
from conf.trainer_schema import TrainerConfig
from trainer.experience import Rollout
from trainer.metrics.step import StepMetrics
from trainer.metrics.throughput import Throughput
from trainer.outputs.console import Console
from trainer.outputs.run_folder import RunFolder
from trainer.outputs.samples import pick_samples
from trainer.roles.worker_groups import Roles
from trainer.tracking.messages import STEP, Entry
from trainer.tracking.trackers import Trackers

_VALIDATION_PREFIXES = (STEP, "val-", "val/", "timing_s/testing")


class StepLogger:
    """Completes each step's metrics with memory and throughput, and writes them everywhere."""

    def __init__(
        self,
        config: TrainerConfig,
        data: DataConfig,
        roles: Roles,
        folder: RunFolder,
        console: Console,
        trackers: Trackers,
    ) -> None:
        self.config = config
        self.data = data
        self.roles = roles
        self.folder = folder
        self.console = console
        self.trackers = trackers
        self.throughput = Throughput(config, roles)

    def log(self, metrics: StepMetrics, trained: list[Rollout] | None, validated: list[Rollout] | None) -> None:
        """Logs one step. The trackers get its training or validation part only if that part's rollouts are given."""
        metrics.add_all(self.roles.take_memory_peaks(), prefix="actor/perf/")
        record = metrics.as_record()
        record |= self.throughput.metrics(record)
        self.folder.append_metrics(record)
        self.console.show(record)
        if not self.trackers.relays or (trained is None and validated is None):
            return
        if trained is None:
            record = {name: value for name, value in record.items() if name.startswith(_VALIDATION_PREFIXES)}
        samples = {
            "train": pick_samples(trained or [], self.config.log_train_generations, self.data),
            "val": pick_samples(validated or [], self.config.log_val_generations, self.data),
        }
        self.trackers.log(Entry(int(record[STEP]), record, {split: items for split, items in samples.items() if items}))
