"""Compares the built-in graders with verl's and ms-swift's on the tests' labelled answers."""

import contextlib
import importlib.machinery
import importlib.util
import io
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import yaml

from workers.reward import compat
from workers.reward.builtin import maths, verl_scores

CASES = Path(__file__).parents[2] / "tests/workers/reward/grader_cases.yaml"
# The scorers of verl that compare text, each with the response that it asks for.
TEXT_SCORERS = {"gsm8k": "#### {}", "math_reward": "\\boxed{{{}}}", "math_dapo": "Answer: {}"}


class Case(NamedTuple):
    """A row's answer, a final answer or a whole response, and whether that is right."""

    kind: str
    answer: Any
    given: str
    is_right: bool

    @property
    def is_whole_response(self) -> bool:
        return "\\boxed" in self.given or "<answer>" in self.given

    @property
    def in_box(self) -> str:
        return self.given if self.is_whole_response else f"<think>Let me see.</think> \\boxed{{{self.given}}}"

    @property
    def in_block(self) -> str:
        return self.given if self.is_whole_response else f"<think>Let me see.</think><answer>{self.given}</answer>"


def read_cases() -> Iterator[Case]:
    for kind, rows in yaml.safe_load(CASES.read_bytes()).items():
        for answer, right, wrong in rows:
            yield from (Case(kind, answer, given, given in right) for given in right + wrong)


def load_file(package: str, path: str) -> ModuleType:
    """Imports one file of a package without the package itself, which would need all of its dependencies."""
    found = importlib.machinery.PathFinder.find_spec(package)
    if not (found and found.origin):
        sys.exit(f"{package} is not installed. docs/graders.md has the command that installs the peers.")
    spec = importlib.util.spec_from_file_location(Path(path).stem, Path(found.origin).parent / path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compare_graders(cases: list[Case]) -> None:
    """Prints, for each kind of case, the right answers that each grader refuses and the wrong ones that it pays."""
    compat.install()  # ms-swift's file imports a class that its accuracy does not use.
    verl, swift = load_file("verl", "utils/reward_score/geo3k.py"), load_file("swift", "rewards/orm.py").MathAccuracy()
    graders: dict[str, Callable[[Case], float]] = {
        "LookOnce": lambda case: maths.correct(case.in_box, case.answer)["score"],
        "verl": lambda case: verl.acc_reward(case.in_box, str(case.answer)),
        "ms-swift": lambda case: swift([case.in_block], [str(case.answer)])[0],
    }
    errors: Counter[tuple[str, str, bool]] = Counter()
    for name, grade in graders.items():
        for case in cases:
            if bool(grade(case)) != case.is_right:
                errors.update((kind, name, case.is_right) for kind in (case.kind, "all"))
                print(
                    f"{name} {'refuses' if case.is_right else 'pays'} {case.given!r} for {case.answer!r} ({case.kind})"
                )
    print("\n| Kind | Cases |", " | ".join(f"{name} refuses | {name} pays" for name in graders), "|")
    for kind, count in (*Counter(case.kind for case in cases).items(), ("all", len(cases))):
        counts = (str(errors[kind, name, is_right]) for name in graders for is_right in (True, False))
        print(f"| {kind} | {count} |", " | ".join(counts), "|")


def compare_text_scorers(cases: list[Case]) -> None:
    """Prints how often the scorers behind `data_source` give another result than verl's own."""
    for name, form in TEXT_SCORERS.items():
        theirs = load_file("verl", f"utils/reward_score/{name}.py").compute_score
        ours = verl_scores.MODULES[name]["compute_score"]
        calls = [(text, str(case.answer)) for case in cases for text in (form.format(case.given), case.in_box)]
        with contextlib.redirect_stdout(io.StringIO()):  # verl prints the errors that it catches.
            differences = [call for call in calls if ours(*call) != theirs(*call)]
        print(f"{name}: {len(differences)} of {len(calls)} results differ from verl's.", *differences)


def main() -> None:
    logging.disable(logging.WARNING)
    cases = list(read_cases())
    compare_graders(cases)
    compare_text_scorers(cases)


if __name__ == "__main__":
    main()
