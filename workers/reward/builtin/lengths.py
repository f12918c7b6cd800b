"""ms-swift's rewards on a response's length and repetition, under its names for their settings."""

import math
from typing import Any

from conf.errors import ConfigError
from workers.reward.builtin.maths import accuracy


class Cosine:
    """Pays a right answer more the shorter it is, and penalizes a wrong one less the longer (arXiv:2502.03373)."""

    def __init__(
        self,
        max_completion_length: int,
        cosine_min_len_value_wrong: float = -0.5,
        cosine_max_len_value_wrong: float = 0.0,
        cosine_min_len_value_correct: float = 1.0,
        cosine_max_len_value_correct: float = 0.5,
        cosine_max_len: int | None = None,
    ) -> None:
        self.max_len = max_completion_length if cosine_max_len is None else cosine_max_len
        _require_count("cosine.cosine_max_len", self.max_len)
        self.wrong = float(cosine_min_len_value_wrong), float(cosine_max_len_value_wrong)
        self.right = float(cosine_min_len_value_correct), float(cosine_max_len_value_correct)

    def __call__(self, completions: list[str], solution: list[Any], response_token_ids: list[list[int]]) -> list[float]:
        scores = []
        for text, answer, ids in zip(completions, solution, response_token_ids, strict=True):
            shortest, longest = self.right if accuracy(text, answer)["score"] else self.wrong
            scores.append(longest + (shortest - longest) * (1 + math.cos(math.pi * len(ids) / self.max_len)) / 2)
        return scores


class Repetition:
    """Penalizes the share of a response's word n-grams that repeat an earlier one."""

    def __init__(self, repetition_n_grams: int = 3, repetition_max_penalty: float = -1.0) -> None:
        _require_count("repetition.repetition_n_grams", repetition_n_grams)
        self.size, self.max_penalty = repetition_n_grams, float(repetition_max_penalty)

    def __call__(self, completions: list[str]) -> list[float]:
        scores = []
        for text in completions:
            words = text.lower().split()
            grams = [tuple(words[start : start + self.size]) for start in range(len(words) - self.size + 1)]
            scores.append(self.max_penalty * (1 - len(set(grams)) / len(grams)) if grams else 0.0)
        return scores


class SoftOverlong:
    """DAPO's penalty, which falls from 0 to -1 over the last `soft_cache_length` tokens before `soft_max_length`."""

    def __init__(
        self, max_completion_length: int, soft_cache_length: int | None = None, soft_max_length: int | None = None
    ) -> None:
        limit = max_completion_length if soft_max_length is None else soft_max_length
        _require_count("soft_overlong.soft_max_length", limit)
        if not isinstance(soft_cache_length, int) or not 0 < soft_cache_length < limit:
            raise ConfigError(
                f"Set reward.kwargs.soft_overlong.soft_cache_length to a number of tokens from 1 to {limit - 1}: the "
                f"penalty grows over so many before the length limit of {limit}."
            )
        self.free_length, self.cache_length = limit - soft_cache_length, soft_cache_length

    def __call__(self, completions: list[str], response_token_ids: list[list[int]]) -> list[float]:
        return [min((self.free_length - len(ids)) / self.cache_length, 0.0) for ids in response_token_ids]


def _require_count(key: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"reward.kwargs.{key}={value} is not allowed. Make it a whole number, at least 1.")
