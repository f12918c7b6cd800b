"""Sorts runs into variants, whose runs differ only by seed, and lists what differs between them."""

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
# These keys change where output goes, or what is kept or watched, and never a score.
_BOOKKEEPING = (
    *OUTPUT_FOLDERS,
    *(f"trainer.{start}" for start in ("project_name", "experiment_name", "log", "wandb.", "save_freq", "test_freq")),
    *(f"trainer.{start}" for start in ("val_before_train", "max_actor_ckpt", "max_critic_ckpt", "export_dtype")),
    *(f"trainer.{start}" for start in ("resume_mode", "phase_timeout", "startup_timeout", "max_restarts")),
    "trainer.val_shuffled_images",
    "global_profiler.",
)
# A cluster's nodes may differ in these keys, which must not split a variant.
_NODE_KEYS = ("hardware.platform", "hardware.cores")
_ABSENT, _DATA = "(absent)", "data fingerprints"


@dataclass(frozen=True)
class RunVariant:
    """One configuration in a comparison: a single run, or several runs that differ only by seed.

    The report calls several such runs a band.
    """

    number: int
    runs: list[SavedRun]

    @property
    def letter(self) -> str:
        """The variant's label: A to Z, then A1 and so on."""
        rounds, index = divmod(self.number, len(ascii_uppercase))
        return ascii_uppercase[index] + str(rounds or "")

    @property
    def colour(self) -> int:
        return self.number % COLOURS

    @property
    def description(self) -> str:
        band = f"a band of {counted(len(self.runs), 'seed')}: " if len(self.runs) > 1 else ""
        return band + ", ".join(f"{run.folder} ({progress(run)})" for run in self.runs)


@dataclass(frozen=True)
class Difference:
    """A config key or a provenance entry whose value is not the same in all runs."""

    name: str
    values: list[list[str]]  # For each variant, one value, or each run's value if they differ.


@dataclass(frozen=True)
class Differences:
    """Everything that differs between the compared runs."""

    settings: list[Difference]
    provenance: list[Difference]
    bookkeeping: list[Difference]  # Config keys that cannot affect scores.


def sort_into_variants(runs: list[SavedRun]) -> list[RunVariant]:
    """Puts runs that differ only by seed into one variant.

    A run that repeats a variant's seed starts another variant, because it would understate the spread between seeds.
    """
    bands: list[tuple[dict[str, Any], list[SavedRun]]] = []
    for run in runs:
        known = _config_with_fingerprints(run) | provenance(run)
        identity = {key: value for key, value in known.items() if not key.startswith(_BOOKKEEPING + SEEDS + _NODE_KEYS)}
        for band_identity, band in bands:
            if band_identity == identity and _seeds(run) not in map(_seeds, band):
                band.append(run)
                break
        else:
            bands.append((identity, [run]))
    return [RunVariant(number, band) for number, (_, band) in enumerate(bands)]


def differences(variants: list[RunVariant]) -> Differences:
    """Returns the config keys and provenance entries that differ between the variants' runs."""
    runs = [run for variant in variants for run in variant.runs]
    configs, known = {run: run.config for run in runs}, {run: provenance(run) for run in runs}

    def difference(key: str, values: dict[SavedRun, dict[str, Any]]) -> Difference:
        cells = [[value_text(values[run].get(key, _ABSENT)) for run in variant.runs] for variant in variants]
        return Difference(key, [cell[:1] if len(set(cell)) == 1 else cell for cell in cells])

    named = {run: known[run] | {_DATA: _named_fingerprints(run)} for run in runs}
    in_effect = differing_keys([_config_with_fingerprints(run) for run in runs])
    keys = differing_keys(list(configs.values()))
    settings = [key for key in keys if key in in_effect and not key.startswith(_BOOKKEEPING)]
    # The seed is not listed as a difference if every variant has the same set of seeds.
    has_same_seeds = (
        len(variants) > 1 and len({frozenset(str(_seeds(run)) for run in variant.runs) for variant in variants}) == 1
    )
    return Differences(
        [difference(key, configs) for key in settings if not (has_same_seeds and key in SEEDS)],
        [difference(key, named) for key in differing_keys(list(known.values()))],
        [difference(key, configs) for key in keys if key not in settings],
    )


def provenance(run: SavedRun) -> dict[str, Any]:
    """Returns what a run was made from: its data, model, code, library versions and hardware.

    Files are identified by their fingerprints, not by their paths.
    """
    manifest = run.manifest
    devices = Counter(map(str, manifest.get("hardware.devices") or ()))
    return {
        _DATA: ", ".join(fingerprint[:12] for fingerprint in run.data.values()),
        **{key: value for key, value in manifest.items() if key.startswith("rows.")},
        "model fingerprint": _model_fingerprint(run),
        "chat template": str(manifest.get("model.chat_template"))[:12],
        "code fingerprints": ", ".join(str(value)[:12] for key, value in manifest.items() if key.startswith("code.")),
        **{key.partition(".")[2]: value for key, value in manifest.items() if key.startswith("earlier_settings.")},
        "commit": manifest.get("commit"),
        **{key: value for key, value in manifest.items() if key.startswith(("versions.", "hardware."))},
        "hardware.devices": ", ".join(f"{count} x {name}" for name, count in devices.items()),
    }


def progress(run: SavedRun) -> str:
    """Returns how far a run got, as text such as "step 40 of 100"."""
    if run.config.get("trainer.val_only"):
        return "validation only"
    total = run.manifest.get("total_steps") or run.config.get("trainer.total_training_steps")
    if isinstance(total, int) and total > run.last_step:
        return f"step {run.last_step:,} of {total:,}"
    return counted(run.last_step, "step")


def name_of(run: SavedRun) -> str:
    """Returns the name of a run's folder. A sweep's runs are only numbered, so they get the sweep's name too."""
    parent, name = os.path.split(os.path.abspath(run.folder))
    return f"{os.path.basename(parent)}/{name}" if name.isdecimal() else name


def _seeds(run: SavedRun) -> list[Any]:
    return [run.config.get(key) for key in SEEDS]


def _named_fingerprints(run: SavedRun) -> str:
    return ", ".join(f"{os.path.basename(label)} {fingerprint[:12]}" for label, fingerprint in run.data.items())


def _model_fingerprint(run: SavedRun) -> str:
    return hashlib.sha256(ascii(run.model).encode()).hexdigest()[:12]


def _config_with_fingerprints(run: SavedRun) -> dict[str, Any]:
    """Returns the run's config with fingerprints in place of paths, so that a moved file is not a difference."""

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
