"""Evaluates and compares LaTeX through math-verify. The only module that imports it, and SymPy."""

import functools
import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeVar

import math_verify
import sympy
from latex2sympy2_extended.antlr_parser import PSParser
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

TIME_LIMIT_S = 5
_DIGITS, _LARGEST, _TOLERANCE = 50, 10**1000, 1e-5
# Only LaTeX is read. The library's other reader, for plain expressions, goes through Python's `eval`.
_LATEX = math_verify.LatexExtractionConfig(boxed_match_priority=0)
# The library would take a last letter, such as the h of `\pi r^2 h`, for a unit.
_READER = replace(_LATEX, normalization_config=replace(_LATEX.normalization_config, units=False))

# Hydra pins ANTLR 4.9.3. The library's parser for that version lacks this method, so no percentage would parse.
if not hasattr(PSParser.AtomContext, "FUNC_GAMMA"):
    PSParser.AtomContext.FUNC_GAMMA = lambda self: None
# The library warns that its own time limits are off. `_within_limit` sets one around the whole comparison.
logging.getLogger("math_verify").setLevel(logging.ERROR)

T = TypeVar("T")


@functools.lru_cache(maxsize=4096)
def evaluate(formula: str) -> Fraction | None:
    """Returns the value of a formula without variables, or None if it is no real number."""

    def compute() -> Fraction | None:
        value = _parse(formula).doit()
        if not value.is_Rational:
            value = value.evalf(_DIGITS)
        if value != 0 and not 1 < abs(value) * _LARGEST < _LARGEST**2:
            return None
        exact = sympy.Rational(value)
        return Fraction(exact.p, exact.q)

    return _within_limit(compute, formula)


def are_equivalent(given: str, expected: str) -> bool:
    """Returns whether two expressions, equations, inequalities, sets or matrices are the same."""

    def compare() -> bool:
        gold, target = _parse(expected), _parse(given)
        options = {"allow_set_relation_comp": True, "timeout_seconds": None, "raise_on_error": True}
        return math_verify.verify(gold, target, **options) and not _differ_in_scale(gold, target)

    return bool(_within_limit(compare, given))


def _differ_in_scale(*sides: Any) -> bool:
    """Returns whether two expressions differ at a sample point. To math-verify, all tiny values are equal."""
    if not all(isinstance(side, sympy.Eq) for side in sides) or sides[0].lhs == sides[1].lhs:
        sides = tuple(side.rhs if isinstance(side, sympy.Eq) else side for side in sides)
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in sides):
        return False
    symbols = sorted(sides[0].free_symbols | sides[1].free_symbols, key=str)
    point = {symbol: sympy.Rational(7 + 2 * index, 13) for index, symbol in enumerate(symbols)}
    first, second = (side.doit().subs(point).evalf() for side in sides)
    if not (first.is_number and second.is_number and first.is_finite and second.is_finite):
        return False
    return bool(abs(first - second) > _TOLERANCE * abs(first))


def _parse(formula: str) -> Any:
    options = {"fallback_mode": "no_fallback", "extraction_mode": "first_match", "parsing_timeout": None}
    (parsed,) = math_verify.parse(f"\\boxed{{{formula}}}", [_READER], raise_on_error=True, **options)
    return parsed


def _within_limit(compute: Callable[[], T], formula: str) -> T | None:
    """Returns the result, or None on nonsense. Raises TimeoutError if it takes too long."""
    # The limit is a signal, which only the main thread can set. Elsewhere `reward.timeout_s` is the only limit.
    limit = TIME_LIMIT_S if threading.current_thread() is threading.main_thread() else None
    try:
        return timeout(limit)(compute)()
    except TimeoutException:
        raise TimeoutError(f"math-verify gave up on {formula!r:.200}") from None
    except Exception:  # SymPy raises many kinds on nonsense, which is simply a wrong answer.
        return None
