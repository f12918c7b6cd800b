"""The graders that reward files import from verl's and slime's packages, by the name of their module."""

from types import SimpleNamespace
from typing import Any

from workers.reward.builtin import verl_scores
from workers.reward.builtin.extraction import last_box


def _grade_boxed(solution_str: str, ground_truth: object) -> bool:
    """slime's `grade_answer_verl`: whether the last box equals the label, which may be boxed too."""
    label = "" if ground_truth is None else str(ground_truth)
    return bool(label and verl_scores.geo3k_accuracy(solution_str, last_box(label) or label))


_SLIME_MATH = {
    "extract_answer": last_box,
    "extract_boxed_answer": last_box,
    "last_boxed_only_string": verl_scores.last_boxed_only_string,
    "remove_boxed": verl_scores.remove_boxed,
    "grade_answer_verl": _grade_boxed,
    "grade_answer_mathd": verl_scores.is_equiv,
    "grade_answer_sympy": verl_scores.prime_grade,
}
_PACKAGES: dict[str, dict[str, dict[str, Any]]] = {
    "verl.utils.reward_score": verl_scores.MODULES,
    "slime.rollout.rm_hub": {"math_utils": _SLIME_MATH, "math_dapo_utils": verl_scores.MODULES["math_dapo"]},
}
_PACKAGE_FUNCTIONS: dict[str, dict[str, Any]] = {
    "verl.utils.reward_score": dict.fromkeys(
        ("default_compute_score", "_default_compute_score"), verl_scores.default_compute_score
    ),
    "slime.rollout.rm_hub": {
        "extract_boxed_answer": last_box,
        "grade_answer_verl": _grade_boxed,
        "compute_score_dapo": verl_scores.dapo_score,
    },
}


def names_in(module: str) -> dict[str, Any]:
    """Returns what one of the two packages, or a module in it, offers. A package also offers its modules."""
    if module in _PACKAGES:
        submodules = {name: SimpleNamespace(**functions) for name, functions in _PACKAGES[module].items()}
        return submodules | _PACKAGE_FUNCTIONS[module]
    package, _, name = module.rpartition(".")
    return _PACKAGES.get(package, {}).get(name, {})
