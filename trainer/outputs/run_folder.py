"""Locks and writes the run folder, `trainer.default_local_dir`."""

import contextlib
import fcntl
import json
import logging
import math
import os
import secrets
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from omegaconf import OmegaConf

from conf.errors import ConfigError
from conf.frozen import with_values
from conf.saved import saved_config
from conf.schema import Config
from conf.text_files import read_json
from trainer.checkpoints.resuming import earlier_settings
from trainer.checkpoints.store import Checkpoint, list_checkpoints, mark_latest, remove_staging_dirs
from trainer.job import Job
from trainer.outputs.archive import (
    METRICS,
    existing_files,
    files_after_step,
    has_training_output,
    keep_metrics_up_to,
    move_to_archive,
)
from trainer.outputs.manifest import describe_job
from workers.cluster.worker_process import WorkerInfo

log = logging.getLogger(__name__)

_REWRITTEN = ("config.yaml", "manifest.json", "final", "final.unexported", "report.html")


class RunFolder:
    """A context manager that keeps other runs out of the folder. Nothing in the folder changes before `open`."""

    def __init__(self, job: Job, inputs: dict[str, str], start: Checkpoint | None) -> None:
        self.start = start
        self.inputs = inputs  # The job's `input_fingerprints` as it started.
        trainer = job.config.trainer
        self.path = Path(trainer.default_local_dir)
        is_from_here = start is not None and start.folder.parent.resolve() == self.path.resolve()
        # The folder's files up to this step belong to this run, and are kept.
        self.resumed_step = start.step if start and is_from_here and not trainer.val_only else None
        changes = {}
        if trainer.val_only and has_training_output(self.path):  # A subfolder leaves the training's files alone.
            name = f"validation_of_step_{start.step if start else 0}"
            if not start:
                log.warning("Validating the starting model, not what was trained in %s.", self.path)
            self.path /= name
            if trainer.validation_data_dir:
                changes["trainer.validation_data_dir"] = str(Path(trainer.validation_data_dir, name))
        self.final, self.unexported = self.path / "final", self.path / "final.unexported"
        self.manifest = describe_job(job)
        self.manifest["resumed_from"] = str(start.folder) if start else None
        self.earlier_settings = earlier_settings(job, inputs, start) if start else {}
        self.manifest["earlier_settings"] = self.earlier_settings
        if trainer.val_only and start:  # Then config.yaml repeats this validation in any other folder too.
            changes["trainer.resume_from_path"] = str(start.folder)
        self.job = replace(job, config=with_values(job.config, changes))
        self.run_id = self.manifest["run_id"] = self._resumed_id() or secrets.token_hex(6)
        self.manifest["restarts"] = []
        self.manifest["failed_fast_paths"] = {}
        self._lock: int | None = None
        self.is_open = False

    def __enter__(self) -> Self:
        self._refuse_to_replace_inputs()
        if self.path.is_dir():
            self._lock_folder()
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_open:
            remove_staging_dirs(self.path)  # A save that failed may have filled the disk.
        if self._lock is not None:
            os.close(self._lock)

    def is_finished(self) -> bool:
        """Returns whether the folder already holds this job's last step and its exported model."""
        return self.resumed_step == self.job.total_steps and self.final.exists() and not self._later_than_start()

    def open(self, config: Config) -> None:
        """Archives the files that this run would replace, and writes `config.yaml` and the manifest."""
        if self.is_open:
            return
        try:
            for folder in (self.path, *self._dump_folders().values()):
                folder.mkdir(parents=True, exist_ok=True)
            self._lock_folder()
            move_to_archive(self.path, self._replaced(), self.resumed_step)
            keep_metrics_up_to(self.path, self.resumed_step)
            self.mend()
            OmegaConf.save(OmegaConf.create(saved_config(config)), self.path / "config.yaml")
            self._write_manifest()
        except OSError as error:
            raise ConfigError(f"Cannot write the run's files: {error}. Choose another folder for them.") from None
        self.is_open = True

    def mend(self) -> None:
        """Removes the files that a killed run left half written, and brings the step marker up to date."""
        remove_staging_dirs(self.path)
        for partial in self.path.glob(".report.html.*.partial"):
            if partial.is_file():
                partial.unlink()
        mark_latest(self.path)

    def rewind(self, cause: str) -> Checkpoint | None:
        """Archives what came after the last checkpoint, and returns the checkpoint to restart from, if there is one."""
        latest = Checkpoint.open(self.path) if self.is_open and list_checkpoints(self.path) else None
        start, step = latest or self.start, latest.step if latest else None
        self.manifest["workers"] = []
        self.manifest["restarts"].append({"from_step": start.step if start else 0, "cause": cause})
        if self.is_open:
            move_to_archive(self.path, files_after_step(self.path, self._dump_folders(), step), step)
            keep_metrics_up_to(self.path, step)
            self.mend()
            self._write_manifest()
        return start

    def record_workers(self, workers: list[WorkerInfo]) -> None:
        self.manifest["workers"] += map(asdict, workers)
        self._write_manifest()

    def record_devices(self, devices: list[str]) -> None:
        self.manifest["hardware"]["devices"] = devices
        self._write_manifest()

    def record_failed_fast_paths(self, causes: dict[str, str]) -> None:
        if causes.keys() - self.manifest["failed_fast_paths"].keys():
            self.manifest["failed_fast_paths"] |= causes
            self._write_manifest()

    def record_choices(self, choices: dict[str, Any]) -> None:
        """Records what the plan chose. `config.yaml` keeps those keys null, so that other hardware chooses anew."""
        self.manifest["chosen_settings"] = choices
        self._write_manifest()

    def append_metrics(self, record: dict[str, float]) -> None:
        """Appends a line to `metrics.jsonl`. NaN and infinity become null, since JSON has neither."""
        line = json.dumps({name: value if math.isfinite(value) else None for name, value in record.items()})
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            print(line, file=file, flush=True)
            os.fsync(file.fileno())  # Otherwise a power cut could leave a checkpoint without its step's metrics.

    def write_rows(self, kind: str, step: int, rows: Iterable[dict[str, Any]]) -> None:
        (self.path / kind).mkdir(exist_ok=True)
        lines = "".join(json.dumps(row, default=str) + "\n" for row in rows)
        (self.path / kind / f"{step}.jsonl").write_text(lines, encoding="utf-8")

    def last_step_in(self, kind: str) -> int:
        """Returns the last step for which `write_rows` has written this kind, or 0."""
        return max((int(file.stem) for file in (self.path / kind).glob("*.jsonl") if file.stem.isdecimal()), default=0)

    def _resumed_id(self) -> str | None:
        """Returns the id by which trackers know a resumed run. A start from another folder's checkpoint has none."""
        if self.resumed_step is not None:
            with contextlib.suppress(ConfigError):
                return read_json(self.path / "manifest.json").get("run_id")
        return None

    def _write_manifest(self) -> None:
        staging = self.path / "manifest.json.partial"
        staging.write_text(json.dumps(self.manifest, indent=2) + "\n", encoding="utf-8")
        staging.replace(self.path / "manifest.json")

    def _lock_folder(self) -> None:
        """Takes a lock that ends with the process. It only warns on a network file system that has no locks."""
        try:
            if self._lock is None:
                self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.__exit__()
            self._lock = None
            raise ConfigError(
                f"Another run is using {self.path}. End it, or change trainer.default_local_dir."
            ) from None
        except OSError as error:
            log.warning("Cannot lock %s (%s). Start no second run in it.", self.path, error)

    def _refuse_to_replace_inputs(self) -> None:
        """Refuses a run that would archive or delete the model, adapter or checkpoint that it starts from."""
        builders = [model.builder for model in self.job.all_models.values()]
        origins = [builder.pretrained.folder for builder in builders]
        origins += [self.job.reward_model.checkpoint.folder] if self.job.reward_model else []
        origins += [self.start.folder] if self.start and self.resumed_step is None else []
        origins += [Path(adapter) for builder in builders if (adapter := builder.config.lora_adapter_path)]
        # A checkpoint may be pruned, and a model that was exported into it would go too.
        replaced = [*self._replaced(), *list_checkpoints(self.path).values()]
        for origin in origins:
            if any(origin.resolve().is_relative_to(path.resolve()) for path in replaced):
                raise ConfigError(
                    f"The run would replace what it starts from, {origin}. Change trainer.default_local_dir."
                )

    def _replaced(self) -> dict[Path, Path]:
        """Returns the files that this run would overwrite, each with its place in the archive."""
        return self._later_than_start() | existing_files(self.path, _REWRITTEN)

    def _dump_folders(self) -> dict[str, Path]:
        trainer = self.job.config.trainer
        dumps = {"rollouts": trainer.rollout_data_dir, "validation": trainer.validation_data_dir}
        if trainer.val_only:
            del dumps["rollouts"]
        return {name: Path(folder) for name, folder in dumps.items() if folder}

    def _later_than_start(self) -> dict[Path, Path]:
        return files_after_step(self.path, self._dump_folders(), self.resumed_step)
