"""Parses the thresholds of rollout correction.

YAML and Hydra read an unquoted range such as `0.5_2` as the number 0.52, so this module also rejects input that they
would misread.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from conf.algorithm_schema import RolloutCorrectionConfig
from conf.errors import ConfigError, suggest
from conf.text_files import read_text

_PREFIX = "algorithm.rollout_correction"
REJECTION_MODES = (
    *(f"{scope}_{statistic}" for scope in ("token", "seq_sum", "seq_mean") for statistic in ("k1", "k2", "k3")),
    "seq_max_k2",
    "seq_max_k3",
)
_KEY = re.compile(r"rollout_[ir]s_threshold")
# Matches a number with an underscore and at most one decimal point. With two points, YAML and Hydra leave it as text.
_MISREAD = re.compile(r"(?<![\w.])(?=[\d.]*_)\d[\d_]*\.?[\d_]*(?![\w.])")


@dataclass(frozen=True)
class Band:
    """A range of ratios. A single threshold `u` gives the range from `1 / u` to `u`."""

    low: float
    high: float
    two_sided: bool  # Whether the user wrote both bounds.


@dataclass(frozen=True)
class RejectionRule:
    """One mode of rejection sampling. It keeps the tokens or responses with `low <= statistic <= high`."""

    mode: str
    low: float
    high: float


def refuse_misread_argument(argument: str) -> None:
    """Raises `ConfigError` if Hydra would read an unquoted range in this command-line argument as one number."""
    if _KEY.search(argument):
        _refuse_misread(re.sub(r"'[^']*'|\"[^\"]*\"", "", argument), "the command line")


def refuse_misread_file(file: Path) -> None:
    """Raises `ConfigError` if YAML would read an unquoted range in this file as one number."""
    nodes = [yaml.compose(read_text(file))]
    while nodes:
        node = nodes.pop()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
            is_unquoted = isinstance(value, yaml.ScalarNode) and not value.style
            if _KEY.fullmatch(str(key.value)) and is_unquoted and "," not in value.value:
                _refuse_misread(value.value, str(file))
            nodes.append(value)


def _refuse_misread(text: str, where: str) -> None:
    if match := _MISREAD.search(text):
        raise ConfigError(
            f"In {where}, the threshold {match[0]} would be read as one number. Put it in quotes: '{match[0]}'."
        )


def weight_band(config: RolloutCorrectionConfig) -> Band:
    """Parses `rollout_is_threshold` into the range of the importance weights."""
    text = str(config.rollout_is_threshold)
    low, _, high = text.partition("_")
    if re.fullmatch(r"0+(\.0*)?", low) and len(bounds := _positive_numbers(high)) == 1:
        return Band(0.0, bounds[0], two_sided=True)
    return _band(text, "rollout_is_threshold")


def rejection_rules(config: RolloutCorrectionConfig) -> list[RejectionRule]:
    """Parses `rollout_rs` and `rollout_rs_threshold` into one rule for each mode."""
    if not config.rollout_rs:
        return []
    modes = [mode.strip() for mode in config.rollout_rs.split(",")]
    if config.rollout_rs_threshold is None:
        raise ConfigError(f"{_PREFIX}.rollout_rs needs bounds. Set {_PREFIX}.rollout_rs_threshold, such as 0.6_1.6.")
    bounds = str(config.rollout_rs_threshold).split(",")
    if len(bounds) not in (1, len(modes)):
        raise ConfigError(
            f"{_PREFIX}.rollout_rs has {len(modes)} modes and {len(bounds)} thresholds. Give one, or one each."
        )
    return [_rule(mode, text) for mode, text in zip(modes, bounds * len(modes), strict=False)]


def _rule(mode: str, text: str) -> RejectionRule:
    if mode not in REJECTION_MODES:
        raise ConfigError(
            f"{_PREFIX}.rollout_rs has no mode {mode}.{suggest(mode, REJECTION_MODES)} "
            f"Choose among {', '.join(REJECTION_MODES)}."
        )
    if mode.endswith("k1"):
        band = _band(text, "rollout_rs_threshold")
        return RejectionRule(mode, math.log(band.low), math.log(band.high))
    bounds = _positive_numbers(text)
    if len(bounds) != 1:
        raise ConfigError(f"{_PREFIX}.rollout_rs_threshold={text} does not suit {mode}. Give one positive number.")
    return RejectionRule(mode, -math.inf, bounds[0])


def _band(text: str, key: str) -> Band:
    bounds = _positive_numbers(text)
    if len(bounds) == 1 and bounds[0] >= 1:
        return Band(1 / bounds[0], bounds[0], two_sided=False)
    if len(bounds) == 2 and bounds[0] <= bounds[1]:
        return Band(bounds[0], bounds[1], two_sided=True)
    raise ConfigError(
        f"{_PREFIX}.{key}={text} is not allowed. Give one number of at least 1, or lo_hi with 0 < lo <= hi."
    )


def _positive_numbers(text: str) -> list[float]:
    """Parses numbers joined by underscores. Returns an empty list unless all are positive numbers."""
    try:
        numbers = [float(part) for part in text.split("_")]
    except ValueError:
        return []
    return numbers if all(number > 0 for number in numbers) else []
