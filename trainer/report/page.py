"""Renders the report and the comparison, each as one HTML file with no scripts and no external resources."""

import functools
import os
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from trainer.outputs.shortening import shortened
from trainer.report import charts, findings, panels, summary, text, variants
from trainer.report.comparison import Comparison
from trainer.report.folder import SavedRun


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Writes a run's report, by default to report.html in its folder, and returns the file's path.

    Raises `ConfigError` if the folder cannot be read, and `OSError` if the file cannot be written.
    """
    run = SavedRun.read(folder)
    only_variant, scores = [variants.RunVariant(0, [run])], summary.scores_by_set(run)
    return _write(
        out or folder / "report.html",
        "report.html",
        run=run,
        name=variants.name_of(run),
        progress=variants.progress(run),
        provenance=variants.provenance(run),
        figures=summary.figures(run, scores),
        findings=findings.findings(run),
        scores=scores,
        samples=summary.samples(run),
        charts=panels.charts(only_variant),
        phases=panels.phase_bars(only_variant, per_step=False),
    )


def write_comparison(comparison: Comparison, out: Path) -> Path:
    return _write(
        out,
        "comparison.html",
        comparison=comparison,
        charts=panels.charts(comparison.variants),
        phases=panels.phase_bars(comparison.variants, per_step=True),
    )


@functools.cache
def _templates() -> jinja2.Environment:
    """Returns the Jinja environment, which escapes HTML and makes control characters visible in every value."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.report"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else text.visible(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["frame"] = charts
    for function in (text.number, text.duration, shortened, text.value_text, text.counted):
        templates.filters[function.__name__] = function
    return templates


def _write(out: Path, template: str, **values: Any) -> Path:
    # The page is staged and then renamed, so that a full disk cannot destroy the last good one.
    staging = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        staging.write_text(_templates().get_template(template).render(values), encoding="utf-8")
        staging.replace(out)
    finally:
        staging.unlink(missing_ok=True)
    return out
