"""Writes a page: one file, with no script and nothing to fetch."""

import functools
import os
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from trainer.report import charts, panels, sides, summary, text
from trainer.report.comparison import Comparison
from trainer.report.folder import SavedRun


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Raises `ConfigError` for a folder that it cannot read, and `OSError` if it cannot write."""
    run = SavedRun.read(folder)
    alone, scores = [sides.Side(0, [run])], summary.set_scores(run)
    return _write(
        out or folder / "report.html",
        "report.html",
        run=run,
        name=sides.name_of(run),
        progress=sides.progress(run),
        facts=sides.facts(run),
        figures=summary.figures(run, scores),
        scores=scores,
        samples=summary.samples(run),
        charts=panels.charts(alone),
        phases=panels.phase_bars(alone, per_step=False),
    )


def write_comparison(comparison: Comparison, out: Path) -> Path:
    return _write(
        out,
        "comparison.html",
        comparison=comparison,
        charts=panels.charts(comparison.sides),
        phases=panels.phase_bars(comparison.sides, per_step=True),
    )


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.report"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else text.visible(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["frame"] = charts
    for function in (text.number, text.duration, text.shortened, text.value_text, text.counted):
        templates.filters[function.__name__] = function
    return templates


def _write(out: Path, template: str, **values: Any) -> Path:
    draft = out.with_name(f".{out.name}.{os.getpid()}.partial")  # A full disk must not cost the last good page.
    try:
        draft.write_text(_templates().get_template(template).render(values), encoding="utf-8")
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)
    return out
