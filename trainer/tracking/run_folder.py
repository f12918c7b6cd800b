"""The files of `trainer.default_local_dir`."""

import contextlib
import itertools
import json
import logging
import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from conf.errors import Refusal
from conf.setting import HIDDEN
from trainer.job import Job
from trainer.tracking.manifest import describe_job
from workers.cluster.host import WorkerInfo

log = logging.getLogger(__name__)

_OWN_FILES = ("config.yaml", "manifest.json", "metrics.jsonl", "val_results", "final")
_SECRET_NAME = re.compile(
    r"(^|[_-])((api|access|secret|private)_?key|^key|token|secret|password|passwd|credentials?|auth\w*)$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


class RunFolder:
    def __init__(self, job: Job) -> None:
        trainer = job.config.trainer
        self.path = Path(trainer.default_local_dir)
        self.final = self.path / "final"
        starts = (job.checkpoint.folder, job.config.critic.model.path)
        if any(start and Path(start).resolve() == self.final.resolve() for start in starts):
            raise Refusal(
                f"The run would replace the model it starts from, {self.final}. Change trainer.default_local_dir."
            )
        dumps = {"rollouts": trainer.rollout_data_dir, "validation": trainer.validation_data_dir}
        dump_folders = {name: Path(folder) for name, folder in dumps.items() if folder}
        self.manifest = describe_job(job)
        try:
            for folder in (self.path, *dump_folders.values()):
                folder.mkdir(parents=True, exist_ok=True)
            self._set_aside_earlier_run(dump_folders)
            OmegaConf.save(OmegaConf.create(_without_secrets(asdict(job.config))), self.path / "config.yaml")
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

    @contextlib.contextmanager
    def writing_final(self) -> Iterator[Path]:
        """`final/` appears only once it is whole."""
        draft = self.path / "final.partial"
        shutil.rmtree(draft, ignore_errors=True)
        yield draft
        draft.rename(self.final)

    def _write_manifest(self) -> None:
        draft = self.path / "manifest.json.partial"
        draft.write_text(json.dumps(self.manifest, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.path / "manifest.json")

    def _set_aside_earlier_run(self, dump_folders: dict[str, Path]) -> None:
        moves = {self.path / name: Path(name) for name in _OWN_FILES if (self.path / name).exists()}
        for name, folder in dump_folders.items():
            moves |= {file: Path(name, file.name) for file in folder.glob("*.jsonl") if file.stem.isdigit()}
        if not moves:
            return
        candidates = (self.path / "earlier" / str(number) for number in itertools.count(1))
        archive = next(candidate for candidate in candidates if not candidate.exists())
        for source, target in moves.items():
            (archive / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, archive / target)
        log.warning("Moved an earlier run's files to %s.", archive)


def _without_secrets(value: Any, is_users_own: bool = False) -> Any:
    """Only free-form keywords can hold a secret; the schema's own `*_key` settings name columns."""
    if isinstance(value, dict):
        return {
            key: HIDDEN
            if is_users_own and isinstance(item, str) and _SECRET_NAME.search(str(key))
            else _without_secrets(item, is_users_own or key in ("reward_kwargs", "kwargs"))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item, is_users_own) for item in value]
    # The text is already resolved, so a `${` that is left in it must not be resolved again on loading.
    return _URL_LOGIN.sub(f"{HIDDEN}@", value).replace("${", r"\${") if isinstance(value, str) else value
