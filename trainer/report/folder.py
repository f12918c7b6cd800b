"""Reads a run folder, which may be of a run that is going on or was killed."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import yaml

from conf.errors import ConfigError
from conf.saved import flat
from trainer.outputs.manifest import FORMAT_VERSION
from trainer.tracking.messages import STEP

T = TypeVar("T")
Curve = dict[int, float]  # By step, in order. NaN where the run's number was not finite.

_MANIFEST = "manifest.json"
_SHOWN = ("val-", "timing_s/", "actor/", "critic/score/mean", "response_length/mean", "training/rollout_probs")
_HEADLINE = re.compile(r"val-core/(?P<set>.*)/(?P<variable>acc|reward)/mean@\d+", re.DOTALL)
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Headline:
    set: str
    variable: str
    metric: str

    def aux(self, ending: str) -> str:
        return f"val-aux{self.metric.removeprefix('val-core')}/{ending}"


@dataclass(frozen=True)
class ValidatedRow:
    set: str
    problem: tuple[str, str, str] | None  # The file's fingerprint, the row in it, and the answer. None: unknown.
    scores: dict[str, float]  # `acc` and `reward`, where it has them, over its responses.
    failed: bool


@dataclass(frozen=True)
class SampledGroup:
    row: int
    prompt: str
    answer: str
    pictures: list[str]  # JPEG in base64.
    responses: list[tuple[str, float]]


@dataclass(eq=False)
class SavedRun:
    folder: Path
    config: dict[str, Any]  # By dotted key.
    manifest: dict[str, Any]  # Likewise.
    data: dict[str, str]  # Each file's fingerprint.
    model: list[str]  # The fingerprints of its files.
    curves: dict[str, Curve] = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "SavedRun":
        manifest = _mapping(folder / _MANIFEST, json.loads)
        if (version := manifest.get("format_version")) != FORMAT_VERSION:
            is_newer = isinstance(version, int) and version > FORMAT_VERSION
            fix = "Upgrade LookOnce." if is_newer else "Name a run's trainer.default_local_dir."
            raise ConfigError(
                f"{folder} has format version {version!r}, and this LookOnce reads {FORMAT_VERSION}. {fix}"
            )
        config = dict(flat(_mapping(folder / "config.yaml", yaml.safe_load)))
        try:
            data = {label: str(source["fingerprint"]) for label, source in manifest["data"].items()}
            model = sorted(map(str, manifest["model"]["fingerprints"].values()))
        except _MALFORMED:
            raise ConfigError(
                f"{folder / _MANIFEST} lacks the data's or the model's fingerprints. Restore it."
            ) from None
        run = cls(folder, config, dict(flat(manifest)), data, model)
        run._read_metrics()
        return run

    @property
    def last_step(self) -> int:
        return max(self.steps, default=0)

    @property
    def headlines(self) -> list[Headline]:
        matches = filter(None, map(_HEADLINE.fullmatch, self.curves))
        return [Headline(match["set"], match["variable"], match[0]) for match in matches]

    @property
    def validated_steps(self) -> set[int]:
        """A step's metrics are written after its rows, so a file without them may be half written."""
        return self.steps_in("val_results") & {step for own in self.headlines for step in self.curves[own.metric]}

    def steps_in(self, subfolder: str) -> set[int]:
        names = (file.stem for file in (self.folder / subfolder).glob("*.jsonl"))
        return {int(name) for name in names if name.isdecimal()} & set(self.steps)

    def validation(self, step: int) -> list[ValidatedRow]:
        return list(self._lines(f"val_results/{step}.jsonl", self._validated_row))

    def samples(self, step: int) -> Iterator[SampledGroup]:
        return self._lines(f"samples/{step}.jsonl", _sampled_group)

    def _read_metrics(self) -> None:
        records = dict(self._lines("metrics.jsonl", _record))  # Of a step that was taken twice, the later counts.
        self.steps = sorted(records)
        curves: dict[str, Curve] = defaultdict(dict)
        for step in self.steps:
            for name, value in records.pop(step).items():
                curves[name][step] = value
        self.curves = dict(curves)

    def _validated_row(self, line: dict[str, Any]) -> ValidatedRow:
        label, _, index = line["where"].rpartition(", row ")
        problem = (self.data[label], index, json.dumps(line["answer"], sort_keys=True)) if label in self.data else None
        means = {name: fmean(map(_number, own)) for name in ("acc", "reward") if (own := line["values"].get(name))}
        scores = {name: mean for name, mean in means.items() if math.isfinite(mean)}
        return ValidatedRow(str(line["set"]), problem, scores, bool(line.get("failed")))

    def _lines(self, name: str, parse: Callable[[Any], T]) -> Iterator[T]:
        damaged = []
        try:
            with (self.folder / name).open("rb") as file:
                for number, line in enumerate(file, 1):
                    try:
                        yield parse(json.loads(line))
                    except _MALFORMED:
                        damaged += [number] if line.strip() else []
        except FileNotFoundError:
            return
        except OSError as error:
            raise ConfigError(f"Cannot read {self.folder / name}: {error.strerror}. Make it a readable file.") from None
        if damaged:
            more = f", and {len(damaged) - 1} more" if len(damaged) > 1 else ""
            note = f"Left out of {name}, as cut short or damaged: line {damaged[0]}{more}."
            self.notes += [note] if note not in self.notes else []


def run_folders(path: Path) -> list[Path]:
    """The folder itself, or a sweep's runs."""
    if (path / _MANIFEST).exists():
        return [path]
    numbered = [file.parent for file in path.glob(f"*/{_MANIFEST}") if file.parent.name.isdecimal()]
    if numbered:
        return sorted(numbered, key=lambda folder: int(folder.name))
    cause = f"{path} has no {_MANIFEST}" if path.is_dir() else f"There is no folder {path}"
    raise ConfigError(f"{cause}. Name a run's trainer.default_local_dir, or a sweep's.")


def is_own_report(file: Path) -> bool:
    return file.name == "report.html" and file.with_name(_MANIFEST).exists()


def _mapping(file: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        values = parse(file.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read {file}: {error}. Restore it, or name another run.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{file} holds no keys. Restore it, or name another run.")
    return values


def _number(value: Any) -> float:
    """The limit keeps sums and ranges finite."""
    return math.nan if value is None or abs(value) > 1e100 else float(value)


def _record(line: dict[str, Any]) -> tuple[int, dict[str, float]]:
    return int(line[STEP]), {name: _number(value) for name, value in line.items() if name.startswith(_SHOWN)}


def _sampled_group(line: dict[str, Any]) -> SampledGroup:
    answer = line["answer"] if isinstance(line["answer"], str) else json.dumps(line["answer"], ensure_ascii=False)
    pictures = [picture for picture in line["pictures"] if _BASE64.fullmatch(picture)]
    responses = [(str(response["text"]), _number(response["score"])) for response in line["responses"]]
    return SampledGroup(int(line["row"]), str(line["prompt"]), answer, pictures, responses)
