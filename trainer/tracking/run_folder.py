"""The files of `trainer.default_local_dir`."""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from conf.errors import Refusal
from conf.schema import Config
from conf.setting import HIDDEN
from trainer.checkpoints.store import SavedStep, remove_unfinished
from trainer.job import Job
from trainer.tracking.earlier import later_files, present, set_aside
from trainer.tracking.manifest import describe_job
from workers.cluster.host import WorkerInfo

_REWRITTEN = ("config.yaml", "manifest.json", "final", "final.unexported")
_SECRET_NAME = re.compile(
    r"(^|[_-])((api|access|secret|private)_?key|^key|token|secret|password|passwd|credentials?|auth\w*)$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


class RunFolder:
    def __init__(self, job: Job, start: SavedStep | None) -> None:
        """Changes nothing yet."""
        self.job = job
        self.path = Path(job.config.trainer.default_local_dir)
        is_own = start is not None and start.folder.resolve().parent == self.path.resolve()
        # What the folder holds up to this step is this run's own past.
        self.resumed_step = start.step if start and is_own and not job.config.trainer.val_only else None
        if start and is_own and job.config.trainer.val_only:
            self.path /= f"validation_of_step_{start.step}"  # The training run's files stay as they are.
        self.final = self.path / "final"
        self.unexported = self.path / "final.unexported"
        for source in (model.source for model in job.models.values()):
            for origin in filter(None, (str(source.checkpoint.folder), source.config.lora_adapter_path)):
                if Path(origin).resolve().is_relative_to(self.final.resolve()):
                    raise Refusal(
                        f"The run would replace the model it starts from, {origin}. Change trainer.default_local_dir."
                    )
        self.manifest = describe_job(job)
        self.manifest["resumed_from"] = str(start.folder) if start else None

    def is_finished(self) -> bool:
        return self.resumed_step == self.job.total_steps and self.final.exists() and not self._later_than_start()

    def open(self) -> None:
        try:
            for folder in (self.path, *self._dump_folders().values()):
                folder.mkdir(parents=True, exist_ok=True)
            set_aside(self.path, self._later_than_start() | present(self.path, _REWRITTEN), self.resumed_step)
            remove_unfinished(self.path)
            OmegaConf.save(OmegaConf.create(saved_config(self.job.config)), self.path / "config.yaml")
            self._write_manifest()
        except OSError as error:
            raise Refusal(f"Cannot write the run's files: {error}. Choose another folder for them.") from None

    def record_workers(self, workers: list[WorkerInfo]) -> None:
        self.manifest["workers"] += map(asdict, workers)
        self._write_manifest()

    def record_devices(self, devices: list[str]) -> None:
        self.manifest["hardware"]["devices"] = devices
        self._write_manifest()

    def append_metrics(self, record: dict[str, float]) -> None:
        """JSON has no NaN or infinity; they become null."""
        line = json.dumps({name: value if math.isfinite(value) else None for name, value in record.items()})
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def write_validation(self, step: int, rows: list[dict[str, Any]]) -> None:
        (self.path / "val_results").mkdir(exist_ok=True)
        lines = "".join(json.dumps(row, default=str) + "\n" for row in rows)
        (self.path / "val_results" / f"{step}.jsonl").write_text(lines, encoding="utf-8")

    def _write_manifest(self) -> None:
        draft = self.path / "manifest.json.partial"
        draft.write_text(json.dumps(self.manifest, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.path / "manifest.json")

    def _dump_folders(self) -> dict[str, Path]:
        trainer = self.job.config.trainer
        dumps = {"rollouts": trainer.rollout_data_dir, "validation": trainer.validation_data_dir}
        if trainer.val_only:
            del dumps["rollouts"]
        return {name: Path(folder) for name, folder in dumps.items() if folder}

    def _later_than_start(self) -> dict[Path, Path]:
        return later_files(self.path, self._dump_folders(), self.resumed_step)


def saved_config(config: Config) -> dict[str, Any]:
    values, ray_init = asdict(config), config.ray_kwargs.ray_init
    if ray_init.env_vars:  # As text, or a secret of digits would pass for a number.
        values["ray_kwargs"]["ray_init"]["runtime_env"]["env_vars"] = ray_init.env_vars
    return _without_secrets(values)


def _without_secrets(value: Any, is_users_own: bool = False) -> Any:
    """Only free-form keywords can hold a secret; the schema's own `*_key` settings name columns."""
    if isinstance(value, dict):
        return {
            key: HIDDEN
            if is_users_own and isinstance(item, str) and _SECRET_NAME.search(str(key))
            else _without_secrets(item, is_users_own or key in ("reward_kwargs", "kwargs", "runtime_env"))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item, is_users_own) for item in value]
    # The text is already resolved, so a `${` that is left in it must not be resolved again on loading.
    return _URL_LOGIN.sub(f"{HIDDEN}@", value).replace("${", r"\${") if isinstance(value, str) else value
