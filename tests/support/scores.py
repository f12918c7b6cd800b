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
