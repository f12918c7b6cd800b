"""The metrics of a finished generation, under validation's names, and their form on the console."""

import re
from collections import Counter
from collections.abc import Iterator

from conf.generate_schema import GenerateConfig
from trainer.generate.answers import accuracies
from trainer.generate.selection import best_responses, reason_to_drop
from trainer.generate.work_folder import WorkFolder
from trainer.metrics.validation import validation_metrics

_BAR_WIDTH = 40


def summarize(folder: WorkFolder, settings: GenerateConfig) -> dict[str, float]:
    """Returns the metrics of all rows, whether they are kept or not, and the counts of what the output has."""
    counts, histogram = Counter[str](), Counter[int]()
    for answers in folder.answers():
        known = [score for score in answers.scores if score is not None]
        counts.update(rows=1, responses=len(answers.lengths), truncated=sum(answers.truncated))
        counts.update(tokens=sum(answers.lengths), tied=len(known) > 1 and len(set(known)) == 1)
        if None not in accuracies(answers.result):
            histogram.update(dict.fromkeys(range(len(answers.lengths) + 1), 0) | {sum(answers.right): 1})
        if (blind := answers.blind_pass_rate) is not None and (rate := answers.pass_rate) is not None:
            counts.update({"blind/rows": 1, "blind": blind, "seeing": rate})
        if reason := reason_to_drop(answers, settings):
            counts[f"dropped/{reason}"] += 1
        else:
            counts["written"] += len(best_responses(answers, settings)) if settings.writes_conversations else 1
    scored = (answers.result for answers in folder.answers() if answers.result.values)
    rows, responses = max(counts["rows"], 1), max(counts["responses"], 1)
    own: dict[str, float] = {name: counts[name] for name in sorted(counts) if "/" in name}
    own |= {"rows": counts["rows"], "written": counts["written"], "tied_group_ratio": counts["tied"] / rows}
    own |= {"response_length/mean": counts["tokens"] / responses, "truncated_ratio": counts["truncated"] / responses}
    own |= {f"rows_with_right/{right}": count for right, count in sorted(histogram.items())}
    if blind_rows := counts["blind/rows"]:
        own["blind/pass_rate"] = counts["blind"] / blind_rows
        own["blind/image_gain"] = (counts["seeing"] - counts["blind"]) / blind_rows
    metrics = validation_metrics(scored, judged=("acc", "reward"))
    return metrics | {f"generate/{name}": value for name, value in own.items()}


def summary_lines(metrics: dict[str, float]) -> Iterator[str]:
    for name, rows in _matching(metrics, "val-aux/(.+)/rows").items():
        left_out = metrics[f"val-aux/{name}/left_out"]
        yield f"{name}: {rows} rows" + f"; {left_out} responses have no score, and are left out" * bool(left_out)
        for statistic, value in _matching(metrics, f"val-core/{re.escape(name)}/([^/]+/[^/]+)").items():
            low, high = (metrics[f"val-aux/{name}/{statistic}/ci_{side}"] for side in ("low", "high"))
            yield f"  {statistic:16} {value:.3f}  ({low:.3f} to {high:.3f})"
    own = _matching(metrics, "generate/(.+)")
    if len(histogram := _matching(own, "rows_with_right/(.+)")) > 2:
        yield f"Rows by right responses of {len(histogram) - 1}:"
        for right, count in histogram.items():
            yield f"  {right:>3} {count:8} {'#' * round(_BAR_WIDTH * count / max(histogram.values()))}".rstrip()
        yield f"Rows whose scores all tie, and so teach GRPO nothing: {own['tied_group_ratio']:.0%}."
    yield f"Responses have {own['response_length/mean']:.0f} tokens on average; {own['truncated_ratio']:.0%} were cut."
    if "blind/rows" in own:
        yield (
            f"With another row's pictures, {own['blind/rows']} rows have a pass rate of {own['blind/pass_rate']:.3f}. "
            f"Their own pictures add {own['blind/image_gain']:.3f}."
        )
    if dropped := _matching(own, "dropped/(.+)"):
        yield f"Dropped rows: {', '.join(f'{count} {reason}' for reason, count in dropped.items())}."


def _matching(metrics: dict[str, float], pattern: str) -> dict[str, float]:
    return {match[1]: value for name, value in metrics.items() if (match := re.fullmatch(pattern, name, re.DOTALL))}
