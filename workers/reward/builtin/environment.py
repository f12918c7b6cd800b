"""The reward that an episode's environment gave."""

from typing import Any


def sum_of_turn_scores(solution_str: str, extra_info: dict[str, Any], **_: object) -> dict[str, float]:
    return {"score": float(sum(extra_info.get("turn_scores", ())))}
