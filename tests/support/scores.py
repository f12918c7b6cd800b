"""Rewards for tests. Every run's reward process imports this, so it imports nothing heavy."""

import zlib


def compute_score(solution_str, **_):
    """Arbitrary but repeatable, and seldom tied."""
    return zlib.crc32(solution_str.encode()) % 101 / 100


def score_unless_tied(solution_str, data_source, **_):
    score = 0.9 if data_source == "tied" else compute_score(solution_str)
    return {"score": score, "checksum": zlib.crc32(solution_str.encode())}


def score_or_fail(solution_str, data_source, **_):
    """Fails on about a quarter of all responses, and on all of those whose source is `down`."""
    if data_source == "down" or zlib.crc32(solution_str.encode()) % 4 == 0:
        raise ConnectionError("The judge is down.")
    return compute_score(solution_str)


def exact_match(solution_str, ground_truth, **_):
    return float(solution_str == ground_truth)


def half_right(solution_str, **_):
    """Gives a bonus beside `acc`, as a format reward does."""
    checksum = zlib.crc32(solution_str.encode())
    return {"score": checksum % 2 + checksum // 2 % 3 / 10, "acc": checksum % 2}


def by_digits(solution_str, **_):
    """The response's first digit is `acc`, and its second a bonus in tenths. It fails on `fails`."""
    return {"score": int(solution_str[:2]) / 10, "acc": int(solution_str[0])}


def starts_with(solution_str, ground_truth, **_):
    """The answer is `^` and then the start of a right response."""
    return float(f"^{solution_str}".startswith(ground_truth))
