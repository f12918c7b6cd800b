"""Reads a run folder, including that of a run that is still going or was killed."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import yaml

from conf.errors import ConfigError
from conf.saved import flat
from trainer.outputs.manifest import FORMAT_VERSION
from trainer.tracking.messages import STEP

T = TypeVar("T")
Curve = dict[int, float]  # A metric's values by step, in order. A value that was not finite is NaN.

_MANIFEST = "manifest.json"
_SHOWN_PREFIXES = (
    "train/",
    "val/",
    *("val-", "timing_s/", "actor/", "rewards/"),
    *("critic/score/mean", "response_length/mean", "training/rollout_probs"),
    *("num_turns/mean", "observation_length/mean", "tools/", "training/off_policy/"),
)
_CORE_METRIC = re.compile(r"val-core/(?P<set>.*)/(?P<variable>acc|reward)/mean@\d+", re.DOTALL)
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class CoreMetric:
    """A validation set's main metric, named `val-core/<set>/<variable>/mean@N`."""

    set: str
    variable: str
    metric: str

    def aux(self, ending: str) -> str:
        """Returns the name of a `val-aux` metric that accompanies this one, such as its `ci_low`."""
        return f"val-aux{self.metric.removeprefix('val-core')}/{ending}"


@dataclass(frozen=True)
class ValidatedRow:
    """One row's result in a validation, read from `val_results/`."""

    set: str
    identity: tuple[str, str, str] | None  # The file's fingerprint, the row's index and its answer, if known.
    scores: dict[str, float]  # The mean `acc` and `reward` of its responses, where it has them.
    failed: bool


class SampledCall(NamedTuple):
    name: str
    reward: float | None
    error: str


class ObservedPart(NamedTuple):
    """A text or a picture of an observation."""

    role: str
    text: str | None  # None for a picture.
    image: str  # JPEG in base64, or empty if the picture was not kept.


class SampledTurn(NamedTuple):
    """A turn of an episode, and what answered it."""

    number: int  # From 1. A long episode's middle turns are not kept.
    text: str
    was_cut: bool
    calls: tuple[SampledCall, ...]
    observation: tuple[ObservedPart, ...]
    not_shown: int  # The number of further calls and parts.
    reward: float | None
    failure: str


class SampledResponse(NamedTuple):
    """A response of a sampled group."""

    text: str
    score: float  # NaN if it is left out.
    is_left_out: bool
    components: tuple[tuple[str, float], ...]  # The name and value of each reward and extra number.
    reasoning: tuple[tuple[str, str], ...]  # The name and text of each judge.
    turns: tuple[SampledTurn, ...] = ()  # Only an episode has any.


@dataclass(frozen=True)
class SampledGroup:
    """A prompt and its scored responses, read from `samples/`."""

    row: int
    prompt: str
    answer: str
    images: list[str]  # JPEG in base64.
    responses: list[SampledResponse]


@dataclass(eq=False)
class SavedRun:
    """A run's config, manifest and metrics, with access to its validation results and samples."""

    folder: Path
    config: dict[str, Any]  # Flattened to dotted keys.
    manifest: dict[str, Any]  # Flattened to dotted keys.
    data: dict[str, str]  # Each data file's fingerprint.
    model: list[str]  # The fingerprints of the pretrained model's files.
    curves: dict[str, Curve] = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "SavedRun":
        manifest = _read_mapping(folder / _MANIFEST, json.loads)
        if (version := manifest.get("format_version")) != FORMAT_VERSION:
            is_newer = isinstance(version, int) and version > FORMAT_VERSION
            fix = "Upgrade LookOnce." if is_newer else "Name a run's trainer.default_local_dir."
            raise ConfigError(
                f"{folder} has format version {version!r}, and this LookOnce reads {FORMAT_VERSION}. {fix}"
            )
        config = dict(flat(_read_mapping(folder / "config.yaml", yaml.safe_load)))
        try:
            data = {label: str(source["fingerprint"]) for label, source in manifest["data"].items()}
            model = sorted(map(str, manifest["model"]["fingerprints"].values()))
        except _MALFORMED:
            raise ConfigError(
                f"{folder / _MANIFEST} lacks the data's or the model's fingerprints. Restore it."
            ) from None
        run = cls(folder, config, dict(flat(manifest)), data, model)
        run._read_metrics()
        run._clip_intervals()
        return run

    @property
    def last_step(self) -> int:
        return max(self.steps, default=0)

    @property
    def core_metrics(self) -> list[CoreMetric]:
        matches = filter(None, map(_CORE_METRIC.fullmatch, self.curves))
        return [CoreMetric(match["set"], match["variable"], match[0]) for match in matches]

    @property
    def validated_steps(self) -> set[int]:
        """The steps whose validation results are complete.

        A step's metrics are written after its rows, so a results file without metrics may be half written.
        """
        return self.steps_in("val_results") & {step for core in self.core_metrics for step in self.curves[core.metric]}

    def metrics_matching(self, pattern: str) -> dict[str, str]:
        """Returns the names of the metrics that match the pattern, by the text of its first group."""
        return {match[1]: name for name in self.curves if (match := re.fullmatch(pattern, name, re.DOTALL))}

    def steps_in(self, subfolder: str) -> set[int]:
        """Returns the steps that have both a file in `subfolder` and a record in metrics.jsonl."""
        names = (file.stem for file in (self.folder / subfolder).glob("*.jsonl"))
        return {int(name) for name in names if name.isdecimal()} & set(self.steps)

    def validation(self, step: int) -> list[ValidatedRow]:
        return list(self._read_lines(f"val_results/{step}.jsonl", self._validated_row))

    def samples(self, step: int) -> Iterator[SampledGroup]:
        return self._read_lines(f"samples/{step}.jsonl", _sampled_group)

    def _read_metrics(self) -> None:
        records = dict(self._read_lines("metrics.jsonl", _record))  # A repeated step's last record counts.
        self.steps = sorted(records)
        curves: dict[str, Curve] = defaultdict(dict)
        for step in self.steps:
            for name, value in records.pop(step).items():
                curves[name][step] = value
        self.curves = dict(curves)

    def _clip_intervals(self) -> None:
        """Keeps the intervals of scores from 0 to 1 within their range, which the first release's metrics can leave."""
        for core in self.core_metrics:
            for prefix, lowest in (("", 0.0), ("image_gain/", -1.0)):
                for curve in (self.curves.get(core.aux(prefix + end), {}) for end in ("ci_low", "ci_high")):
                    for step, end in curve.items():
                        if (end < lowest or end > 1) and self._has_only_fractions(core, step):
                            curve[step] = min(max(end, lowest), 1.0)

    def _has_only_fractions(self, core: CoreMetric, step: int) -> bool:
        """Returns whether a validation's mean and all its rows' scores lie from 0 to 1."""
        return 0 <= self.curves[core.metric].get(step, math.nan) <= 1 and all(
            0 <= row.scores.get(core.variable, 0) <= 1 for row in self.validation(step) if row.set == core.set
        )

    def _validated_row(self, line: dict[str, Any]) -> ValidatedRow:
        label, _, index = line["where"].rpartition(", row ")
        identity = (self.data[label], index, json.dumps(line["answer"], sort_keys=True)) if label in self.data else None
        means = {
            name: fmean(values)
            for name in ("acc", "reward")
            if (values := [_number(value) for value in line["values"].get(name, ()) if value is not None])
        }
        scores = {name: mean for name, mean in means.items() if math.isfinite(mean)}
        return ValidatedRow(str(line["set"]), identity, scores, bool(line.get("failed")))

    def _read_lines(self, name: str, parse: Callable[[Any], T]) -> Iterator[T]:
        """Yields the parsed lines of a JSON Lines file, if it exists. Damaged lines are skipped, with a note."""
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
    """Returns the run folders that a path names: the path itself, or the numbered runs of a sweep."""
    if (path / _MANIFEST).exists():
        return [path]
    numbered = [file.parent for file in path.glob(f"*/{_MANIFEST}") if file.parent.name.isdecimal()]
    if numbered:
        return sorted(numbered, key=lambda folder: int(folder.name))
    cause = f"{path} has no {_MANIFEST}" if path.is_dir() else f"There is no folder {path}"
    raise ConfigError(f"{cause}. Name a run's trainer.default_local_dir, or a sweep's.")


def is_own_report(file: Path) -> bool:
    """Returns whether the path is that of a run folder's report.html."""
    return file.name == "report.html" and file.with_name(_MANIFEST).exists()


def _read_mapping(file: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    """Reads a JSON or YAML file that must hold a dictionary."""
    try:
        values = parse(file.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read {file}: {error}. Restore it, or name another run.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{file} holds no keys. Restore it, or name another run.")
    return values


def _number(value: Any) -> float:
    """Converts a value to a float. None and huge values become NaN, so that sums and ranges stay finite."""
    return math.nan if value is None or abs(value) > 1e100 else float(value)


def _record(line: dict[str, Any]) -> tuple[int, dict[str, float]]:
    """Returns the step of a line of metrics.jsonl, and those of its metrics that a report shows."""
    return int(line[STEP]), {name: _number(value) for name, value in line.items() if name.startswith(_SHOWN_PREFIXES)}


def _sampled_response(response: dict[str, Any]) -> SampledResponse:
    components = tuple((name, _number(value)) for name, value in response.get("components", {}).items())
    reasoning = tuple((name, str(text)) for name, text in response.get("reasoning", {}).items())
    score, turns = response["score"], tuple(map(_sampled_turn, response.get("turns", ())))
    return SampledResponse(str(response["text"]), _number(score), score is None, components, reasoning, turns)


def _sampled_turn(turn: dict[str, Any]) -> SampledTurn:
    def reward(holder: dict[str, Any]) -> float | None:
        return None if holder["reward"] is None else _number(holder["reward"])

    return SampledTurn(
        number=int(turn["number"]),
        text=str(turn["text"]),
        was_cut=bool(turn["was_cut"]),
        calls=tuple(SampledCall(str(call["name"]), reward(call), str(call["error"])) for call in turn["calls"]),
        observation=tuple(map(_observed_part, turn["observation"])),
        not_shown=int(turn["not_shown"]),
        reward=reward(turn),
        failure=str(turn["failure"] or ""),
    )


def _observed_part(part: dict[str, Any]) -> ObservedPart:
    image = part.get("picture") or ""
    text = str(part["text"]) if "text" in part else None
    return ObservedPart(str(part["role"]), text, image if _BASE64.fullmatch(image) else "")


def _sampled_group(line: dict[str, Any]) -> SampledGroup:
    answer = line["answer"] if isinstance(line["answer"], str) else json.dumps(line["answer"], ensure_ascii=False)
    images = [image for image in line["pictures"] if _BASE64.fullmatch(image)]
    responses = list(map(_sampled_response, line["responses"]))
    return SampledGroup(int(line["row"]), str(line["prompt"]), answer, images, responses)
