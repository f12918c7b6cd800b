"""Works out the few `$(...)` forms whose value follows from their text: arithmetic, `expr`, `seq` and `basename`."""

import ast
import operator
import re
from collections.abc import Callable
from pathlib import PurePosixPath

_MAX_SEQUENCE = 10_000


def _divide(left: int, right: int) -> int:
    """Rounds towards zero, as the shell does."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if not 0 <= exponent < 64:
        raise ValueError(exponent)
    return base**exponent


_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda left, right: left - right * _divide(left, right),
    ast.Pow: _power,
    ast.LShift: lambda left, right: left * _power(2, right),
}


def arithmetic(expression: str, value_of: Callable[[str], str]) -> str | None:
    """Returns the value of an integer expression, or None if it has none. `value_of` gives a variable's text."""

    def evaluate(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return int(value_of(name))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -evaluate(operand)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
                if abs(number := _OPERATORS[type(sign)](evaluate(left), evaluate(right))) < 2**63:
                    return number
        raise ValueError(expression)

    try:
        return str(evaluate(ast.parse(" ".join(expression.split()), mode="eval").body))
    except (ValueError, SyntaxError, ZeroDivisionError, RecursionError):
        return None


def command_output(words: list[str]) -> str | None:
    """Returns what a command would print, or None if only running it could tell."""
    match words:
        case ["expr", *terms]:
            return arithmetic(" ".join(terms), lambda name: "")
        case ["basename", path]:
            return PurePosixPath(path).name
        case ["seq", *terms] if 1 <= len(terms) <= 3 and all(re.fullmatch(r"[1-9]\d{0,8}", term) for term in terms):
            numbers = list(map(int, terms))
            first, step = numbers[0] if len(numbers) > 1 else 1, numbers[1] if len(numbers) > 2 else 1
            sequence = range(first, numbers[-1] + 1, step)
            return " ".join(map(str, sequence)) if len(sequence) <= _MAX_SEQUENCE else None
    return None
