"""Computes the SVG geometry of a line chart, for the template to draw.

Long curves are downsampled, so a chart's size does not grow with the number of steps.
"""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 50, 346, 10, 166
MAX_POINTS, MAX_DOTS = 200, 25


class Point(NamedTuple):
    """A metric's value at a step, with the range that is shaded around it."""

    step: float
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Series:
    """One labelled curve, in steps and metric values."""

    label: str
    colour: int
    points: list[Point]


@dataclass(frozen=True)
class Trace:
    """A series in SVG coordinates: its line, its shaded range and its dots."""

    label: str
    colour: int
    line: str
    band: str
    dots: list[tuple[float, float, Point]]


@dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` onto the SVG coordinates from `start` to `end`."""

    low: float
    high: float
    spacing: float  # The distance between ticks, in values.
    start: int
    end: int

    def coordinate(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each tick's coordinate and label."""
        first, last = math.ceil(self.low / self.spacing - 1e-6), math.floor(self.high / self.spacing + 1e-6)
        values = [index * self.spacing for index in range(first, last + 1)]
        return [(self.coordinate(value), self._label(value)) for value in values]

    def _label(self, value: float) -> str:
        if value and not (self.spacing >= 1e-4 and abs(value) < 1e6):
            return f"{value:.3g}".replace("e-0", "e-").replace("e+0", "e")
        return f"{value:,.{max(-math.floor(math.log10(self.spacing)), 0) if value else 0}f}"


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x: Axis
    y: Axis
    traces: list[Trace]


def draw(title: str, caption: str, series: list[Series]) -> Chart | None:
    """Lays out a chart of the series, or returns None if none of them has a point."""
    series = [curve for curve in series if curve.points]
    if not series:
        return None
    points = [point for curve in series for point in curve.points]
    x = _step_axis(min(point.step for point in points), max(point.step for point in points))
    y = _value_axis(min(point.low for point in points), max(point.high for point in points))
    return Chart(title, caption, x, y, [_trace(curve, x, y) for curve in series])


def _trace(series: Series, x: Axis, y: Axis) -> Trace:
    points = _downsample(series.points)
    edge = [(point.step, point.high) for point in points] + [(point.step, point.low) for point in reversed(points)]

    def path(corners: list[tuple[float, float]]) -> str:
        return " ".join(f"{x.coordinate(step):g},{y.coordinate(value):g}" for step, value in corners)

    band = path(edge) if any(point.low < point.high for point in points) else ""
    dots = (
        [(x.coordinate(point.step), y.coordinate(point.value), point) for point in points]
        if len(points) <= MAX_DOTS
        else []
    )
    return Trace(series.label, series.colour, path([(point.step, point.value) for point in points]), band, dots)


def _downsample(points: list[Point]) -> list[Point]:
    """Downsamples a curve to at most MAX_POINTS by averaging neighbouring points.

    The shaded range keeps their extremes, so that a spike still shows.
    """
    size = math.ceil(len(points) / MAX_POINTS)
    windows = (zip(*points[start : start + size], strict=True) for start in range(0, len(points), size))
    return [Point(fmean(steps), fmean(values), min(lows), max(highs)) for steps, values, lows, highs in windows]


def _step_axis(first: float, last: float) -> Axis:
    if first == last:
        return Axis(first - 0.9, last + 0.9, 1, LEFT, RIGHT)
    return Axis(0 if first == 1 else first, last, max(_round_spacing(last - first), 1), LEFT, RIGHT)


def _value_axis(low: float, high: float) -> Axis:
    size = max(abs(low), abs(high))
    if size < 1e-30:
        low, high = 0, 1
    elif high - low < size / 50:  # A narrower axis would make rounding errors look like a trend.
        low, high = low - size / 50, high + size / 50
    spacing = _round_spacing(high - low)
    low, high = math.floor(low / spacing + 1e-9) * spacing, math.ceil(high / spacing - 1e-9) * spacing
    return Axis(low, high, spacing, BOTTOM, TOP)


def _round_spacing(extent: float) -> float:
    """Returns a round tick spacing that divides `extent` into at most five intervals."""
    power = 10.0 ** math.floor(math.log10(extent / 5))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if extent / (factor * power) <= 5.001)
