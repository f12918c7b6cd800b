"""What differs between runs, and which of them differ only by seed."""

import hashlib
import os
from collections import Counter
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from conf.saved import OUTPUT_FOLDERS, differing_keys
from trainer.report.folder import SavedRun
from trainer.report.text import counted, value_text

COLOURS = 8
SEEDS = ("trainer.seed", "actor_rollout_ref.rollout.seed")
# They change where output goes, or what is kept or watched, and never a score.
_BOOKKEEPING = (
    *OUTPUT_FOLDERS,
    *(f"trainer.{start}" for start in ("project_name", "experiment_name", "log", "wandb.", "save_freq", "test_freq")),
    *(f"trainer.{start}" for start in ("val_before_train", "max_actor_ckpt", "max_critic_ckpt", "export_dtype")),
    *(f"trainer.{start}" for start in ("resume_mode", "phase_timeout", "startup_timeout", "max_restarts")),
    "trainer.val_shuffled_images",
    "global_profiler.",
)
_OF_NODE = ("hardware.platform", "hardware.cores")  # A cluster's nodes differ in these, which must not split a band.
_ABSENT, _DATA = "(absent)", "data fingerprints"


@dataclass(frozen=True)
class Side:
    """One run, or a band of runs that differ only by seed."""

    number: int
    runs: list[SavedRun]

    @property
    def letter(self) -> str:
        rounds, place = divmod(self.number, len(ascii_uppercase))
        return ascii_uppercase[place] + str(rounds or "")

    @property
    def colour(self) -> int:
        return self.number % COLOURS

    @property
    def description(self) -> str:
        band = f"a band of {counted(len(self.runs), 'seed')}: " if len(self.runs) > 1 else ""
        return band + ", ".join(f"{run.folder} ({progress(run)})" for run in self.runs)


@dataclass(frozen=True)
class Difference:
    name: str
    values: list[list[str]]  # By side: one value, or each of its runs' if they differ.


@dataclass(frozen=True)
class Differences:
    settings: list[Difference]
    facts: list[Difference]
    bookkeeping: list[Difference]


def sides_of(runs: list[SavedRun]) -> list[Side]:
    """A seed that is repeated starts a side of its own, since it would narrow the band's spread."""
    bands: list[tuple[dict[str, Any], list[SavedRun]]] = []
    for run in runs:
        known = _by_content(run) | facts(run)
        identity = {key: value for key, value in known.items() if not key.startswith(_BOOKKEEPING + SEEDS + _OF_NODE)}
        for own, band in bands:
            if own == identity and _seeds(run) not in map(_seeds, band):
                band.append(run)
                break
        else:
            bands.append((identity, [run]))
    return [Side(number, band) for number, (_, band) in enumerate(bands)]


def differences(sides: list[Side]) -> Differences:
    runs = [run for side in sides for run in side.runs]
    configs, known = {run: run.config for run in runs}, {run: facts(run) for run in runs}

    def row(key: str, values: dict[SavedRun, dict[str, Any]]) -> Difference:
        texts = [[value_text(values[run].get(key, _ABSENT)) for run in side.runs] for side in sides]
        return Difference(key, [own[:1] if len(set(own)) == 1 else own for own in texts])

    named = {run: known[run] | {_DATA: _named_fingerprints(run)} for run in runs}
    in_effect = differing_keys([_by_content(run) for run in runs])
    keys = differing_keys(list(configs.values()))
    settings = [key for key in keys if key in in_effect and not key.startswith(_BOOKKEEPING)]
    # Bands of the same seeds do not differ in them.
    has_same_seeds = len(sides) > 1 and len({frozenset(str(_seeds(run)) for run in side.runs) for side in sides}) == 1
    return Differences(
        [row(key, configs) for key in settings if not (has_same_seeds and key in SEEDS)],
        [row(key, named) for key in differing_keys(list(known.values()))],
        [row(key, configs) for key in keys if key not in settings],
    )


def facts(run: SavedRun) -> dict[str, Any]:
    """What the run was made from, by content and not by place."""
    manifest = run.manifest
    devices = Counter(map(str, manifest.get("hardware.devices") or ()))
    return {
        _DATA: ", ".join(fingerprint[:12] for fingerprint in run.data.values()),
        **{key: value for key, value in manifest.items() if key.startswith("rows.")},
        "model fingerprint": _model_fingerprint(run),
        "chat template": str(manifest.get("model.chat_template"))[:12],
        "code fingerprints": ", ".join(str(own)[:12] for key, own in manifest.items() if key.startswith("code.")),
        **{key.partition(".")[2]: value for key, value in manifest.items() if key.startswith("earlier_settings.")},
        "commit": manifest.get("commit"),
        **{key: value for key, value in manifest.items() if key.startswith(("versions.", "hardware."))},
        "hardware.devices": ", ".join(f"{count} x {name}" for name, count in devices.items()),
    }


def progress(run: SavedRun) -> str:
    if run.config.get("trainer.val_only"):
        return "validation only"
    total = run.manifest.get("total_steps") or run.config.get("trainer.total_training_steps")
    if isinstance(total, int) and total > run.last_step:
        return f"step {run.last_step:,} of {total:,}"
    return counted(run.last_step, "step")


def name_of(run: SavedRun) -> str:
    """A sweep's run has only a number."""
    parent, name = os.path.split(os.path.abspath(run.folder))
    return f"{os.path.basename(parent)}/{name}" if name.isdecimal() else name


def _seeds(run: SavedRun) -> list[Any]:
    return [run.config.get(key) for key in SEEDS]


def _named_fingerprints(run: SavedRun) -> str:
    return ", ".join(f"{os.path.basename(label)} {fingerprint[:12]}" for label, fingerprint in run.data.items())


def _model_fingerprint(run: SavedRun) -> str:
    return hashlib.sha256(ascii(run.model).encode()).hexdigest()[:12]


def _by_content(run: SavedRun) -> dict[str, Any]:
    """The config with fingerprints for paths: a file that was only moved is no difference."""

    def replaced(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(replaced, value))
        if not isinstance(value, str):
            return value
        if value == run.manifest.get("model.path"):
            return _model_fingerprint(run)
        label = max((label for label in run.data if label in value), key=len, default=None)
        return value.replace(label, run.data[label]) if label else value

    return {key: replaced(value) for key, value in run.config.items()}
