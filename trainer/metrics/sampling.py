"""What several responses to one row say together: pass@k and the majority vote."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from workers.reward.builtin.extraction import announced_answers, final_answer


def is_right(value: float) -> bool:
    return value >= 1


def sample_counts(n: int) -> list[int]:
    """Returns the k for which pass@k is reported: 1, 2, 4 and so on, and n itself."""
    return sorted({n, *(2**power for power in range(n.bit_length()))})


def pass_at_k(values: list[float], k: int) -> float:
    """Returns the chance that some of k responses is right, if they are drawn from these without replacement.

    That is the unbiased estimate of Chen et al. (2021). If there are fewer than k, all are drawn.
    """
    wrong, k = len(values) - sum(map(is_right, values)), min(k, len(values))
    return 1 - math.comb(wrong, k) / math.comb(len(values), k)


def vote_of(text: str) -> str:
    """Returns a reply's final answer without case, white space or a closing full stop. It is empty if there is none."""
    answer = (announced_answers(text) or [final_answer(text)])[-1]
    return "".join(answer.casefold().split()).removesuffix(".")


def majority_vote(votes: Iterable[tuple[str, float]]) -> float:
    """Returns the chance that the commonest answer is right. Each vote is an answer and its accuracy.

    A tie is broken at random. Responses without an answer count only if no response has one.
    """
    by_answer = defaultdict(list)
    for answer, value in votes:
        by_answer[answer].append(is_right(value))
    candidates = [results for answer, results in by_answer.items() if answer] or list(by_answer.values())
    most = max(map(len, candidates))
    return fmean(fmean(results) for results in candidates if len(results) == most)
