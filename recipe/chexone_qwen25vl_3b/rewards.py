"""The four rewards of the CheXOne job. Each task's reward does not apply to the other tasks' rows."""

import re
from typing import Any

from recipe.chexone_qwen25vl_3b.radcliq import RadCliQ
from workers.reward.builtin.bertscore import BertScore
from workers.reward.builtin.extraction import BOX
from workers.reward.builtin.grounding import iou

_CHOICE_TASKS = {
    "Closed-Ended VQA",
    "Close-Ended VQA",
    "Image Classification",
    "Temporal Image Classification",
    "View Classification",
    "Disease Classification",
    "Temporal Disease Change Detection",
}
_GROUNDING_TASKS = {"Abnormality Grounding", "Phrase Grounding", "Chest Tube Segmentation", "Pneumothorax Segmentation"}
# Options come from the first of these that finds any.
_OPTION_RULES = (r"\(([A-Za-z0-9])\)", r"\b([A-Za-z0-9])[.:,\s]", r"\b([A-Za-z0-9])\b")
_REGION = re.compile(r"<\|ref\|>([^<]*)<\|/ref\|>\s*<\|box\|>\s*\((\d+),\s*(\d+)\),\s*\((\d+),\s*(\d+)\)\s*<\|/box\|>")
_SLIP_FACTOR = 0.95  # For a wrong region name, or a report without reasoning.


def task_family(task_name: object) -> str:
    if "Findings Generation" in str(task_name) or "Impression Generation" in str(task_name):
        return "generation"
    if task_name in _CHOICE_TASKS | _GROUNDING_TASKS:
        return "choice" if task_name in _CHOICE_TASKS else "grounding"
    raise ValueError(
        f"The task_name {task_name!r} belongs to no family. recipe/chexone_qwen25vl_3b/README.md lists them."
    )


def first_box(text: str) -> tuple[str, str]:
    """What precedes the first box, and its content up to the first closing brace."""
    before, _, rest = text.partition(BOX)
    content, closed, _ = rest.partition("}")
    return before.strip(), content.strip() if closed else ""


def reasoned_box(solution_str: str, **_: object) -> float:
    return float(solution_str.count(BOX) == 1 and all(first_box(solution_str)))


def choice(solution_str: str, ground_truth: object, extra_info: dict[str, Any], **_: object) -> float | None:
    if task_family(extra_info.get("task_name")) != "choice":
        return None
    _before, box = first_box(solution_str)
    given, expected = _options(box), _options(str(ground_truth))
    return len(given & expected) / len(given | expected) if box else 0.0


def grounding(solution_str: str, ground_truth: object, extra_info: dict[str, Any], **_: object) -> float | None:
    if task_family(extra_info.get("task_name")) != "grounding":
        return None
    given, expected = _REGION.search(first_box(solution_str)[1]), _REGION.search(str(ground_truth))
    if not given or not expected:
        return 0.0
    overlap = iou(*([float(number) for number in region.groups()[1:]] for region in (given, expected)))
    return overlap * (1 if given[1].strip().lower() == expected[1].strip().lower() else _SLIP_FACTOR)


class Report:
    def __init__(self, metric: str = "radcliq") -> None:
        """`bertscore` is a lighter stand-in, used only when asked for by name."""
        if metric not in ("radcliq", "bertscore"):
            raise ValueError(f"metric={metric} is neither radcliq nor bertscore")
        self.compare = RadCliQ().rewards if metric == "radcliq" else BertScore().f1

    def __call__(
        self, completions: list[str], ground_truth: list[object], task_name: list[object]
    ) -> list[float | None]:
        scores: list[float | None] = [0.0 if task_family(task) == "generation" else None for task in task_name]
        boxes = list(map(first_box, completions))
        places = [place for place, (_, report) in enumerate(boxes) if report and scores[place] is not None]
        values = self.compare([boxes[place][1] for place in places], [str(ground_truth[place]) for place in places])
        for place, value in zip(places, values, strict=True):
            scores[place] = value * (1 if boxes[place][0] else _SLIP_FACTOR)
        return scores


def _options(text: str) -> set[str]:
    return next(filter(None, (set(re.findall(rule, text)) for rule in _OPTION_RULES)), {text.strip()})
