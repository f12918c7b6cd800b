"""The reward of a job that learns only from a teacher."""


def zero(solution_str: str, **_: object) -> dict[str, float]:
    return {"score": 0.0}
