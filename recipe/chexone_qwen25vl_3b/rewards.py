"""The four rewards of the CheXOne job. A task's reward returns None for the rows of other tasks."""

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
# The options come from the first of these patterns that matches.
_OPTION_RULES = (r"\(([A-Za-z0-9])\)", r"\b([A-Za-z0-9])[.:,\s]", r"\b([A-Za-z0-9])\b")
_REGION = re.compile(r"<\|ref\|>([^<]*)<\|/ref\|>\s*<\|box\|>\s*\((\d+),\s*(\d+)\),\s*\((\d+),\s*(\d+)\)\s*<\|/box\|>")
_PENALTY_FACTOR = 0.95  # It scales the score for a wrong region name, or a report without reasoning.


def task_family(task_name: object) -> str:
    """Returns the kind of a task: "generation", "choice" or "grounding"."""
    if "Findings Generation" in str(task_name) or "Impression Generation" in str(task_name):
        return "generation"
    if task_name in _CHOICE_TASKS | _GROUNDING_TASKS:
        return "choice" if task_name in _CHOICE_TASKS else "grounding"
    raise ValueError(
        f"The task_name {task_name!r} belongs to no family. recipe/chexone_qwen25vl_3b/README.md lists them."
    )


def first_box(text: str) -> tuple[str, str]:
    """Returns the text before the first boxed answer, and the box's content up to the first closing brace."""
    before, _, rest = text.partition(BOX)
    content, closed, _ = rest.partition("}")
    return before.strip(), content.strip() if closed else ""


def reasoned_box(solution_str: str, **_: object) -> float:
    """Scores 1 if the response has exactly one boxed answer, which is not empty and has reasoning before it."""
    return float(solution_str.count(BOX) == 1 and all(first_box(solution_str)))


def choice(solution_str: str, ground_truth: object, extra_info: dict[str, Any], **_: object) -> float | None:
    """Scores a multiple-choice response by the intersection over union of its options and the right ones."""
    if task_family(extra_info.get("task_name")) != "choice":
        return None
    _before, box = first_box(solution_str)
    given, expected = _options(box), _options(str(ground_truth))
    return len(given & expected) / len(given | expected) if box else 0.0


def grounding(solution_str: str, ground_truth: object, extra_info: dict[str, Any], **_: object) -> float | None:
    """Scores a grounding response by its bounding box's IoU, reduced if it names the wrong region."""
    if task_family(extra_info.get("task_name")) != "grounding":
        return None
    given, expected = _REGION.search(first_box(solution_str)[1]), _REGION.search(str(ground_truth))
    if not given or not expected:
        return 0.0
    overlap = iou(*([float(number) for number in region.groups()[1:]] for region in (given, expected)))
    return overlap * (1 if given[1].strip().lower() == expected[1].strip().lower() else _PENALTY_FACTOR)


class Report:
    """Scores a boxed radiology report against the reference report, reduced if no reasoning precedes it."""

    def __init__(self, metric: str = "radcliq") -> None:
        """Loads the metric's models. `bertscore` is lighter than `radcliq`, and is never used as a fallback."""
        if metric not in ("radcliq", "bertscore"):
            raise ValueError(f"metric={metric} is neither radcliq nor bertscore")
        self.compare = RadCliQ().rewards if metric == "radcliq" else BertScore().f1

    def __call__(
        self, completions: list[str], ground_truth: list[object], task_name: list[object]
    ) -> list[float | None]:
        scores: list[float | None] = [0.0 if task_family(task) == "generation" else None for task in task_name]
        boxes = list(map(first_box, completions))
        indices = [index for index, (_, report) in enumerate(boxes) if report and scores[index] is not None]
        values = self.compare([boxes[index][1] for index in indices], [str(ground_truth[index]) for index in indices])
        for index, value in zip(indices, values, strict=True):
            scores[index] = value * (1 if boxes[index][0] else _PENALTY_FACTOR)
        return scores


def _options(text: str) -> set[str]:
    """Returns the option letters or digits in the text, or the whole text if it has none."""
    return next(filter(None, (set(re.findall(rule, text)) for rule in _OPTION_RULES)), {text.strip()})
