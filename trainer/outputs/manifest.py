"""Builds `manifest.json`, which records the software, hardware, data, model and code that a run used."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conf.paths import fingerprint
from conf.saved import flat

if TYPE_CHECKING:  # The report reads the format's version, and imports no PyTorch.
    from trainer.data.shards import Source
    from trainer.job import Job

FORMAT_VERSION = 1
_PACKAGES = (
    "lookonce",
    "torch",
    "torchvision",
    "transformers",
    "tokenizers",
    "peft",
    "datasets",
    "pillow",
    "ray",
    "hydra-core",
    "megatron-core",
    "vllm",
    "sglang",
)


def describe_job(job: "Job") -> dict[str, Any]:
    """Returns a job's manifest. The lists of devices and workers are left empty, to be filled once they start."""
    splits = {"train": job.train_rows, "val": job.val_rows}
    sources = [part.source for rows in splits.values() for part in rows.selections]
    return {
        "format_version": FORMAT_VERSION,
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
        "commit": _git_commit(),
        "hardware": {"platform": platform.platform(), "cores": os.cpu_count(), "devices": []},
        "data": {source.label: {"rows": len(source), "fingerprint": _source_fingerprint(source)} for source in sources},
        "rows": {name: {"kept": len(rows), **rows.dropped} for name, rows in splits.items()},
        "total_steps": job.total_steps,
        "model": {
            "path": job.pretrained.path,
            "fingerprints": job.pretrained.fingerprints,
            "chat_template": hashlib.sha256(str(job.processor.chat_template).encode()).hexdigest(),
        },
        "code": {file: fingerprint(Path(file)) for file in _user_code_files(job)},
        "workers": [],
    }


def _user_code_files(job: "Job") -> list[str]:
    """Returns the Python files that the config names, such as rewards and losses, but not what those import."""
    values = []
    for _, value in flat(asdict(job.config)):
        values += value if isinstance(value, list) else [value]
    files = (re.fullmatch(r"(.+\.py)(:[\w.]+)?", value) for value in values if isinstance(value, str))
    return [file[1] for file in files if file and os.path.isfile(file[1])]


def _source_fingerprint(source: "Source") -> str:
    return fingerprint(Path(source.label)) if os.path.isfile(source.label) else source.version


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _git_commit() -> str | None:
    """Returns LookOnce's Git commit, or None if it is not running from a checkout."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
