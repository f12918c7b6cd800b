"""The built-in reward functions."""

from collections.abc import Callable
from typing import Any

from workers.user_code import load_import_path

ENVIRONMENT_REWARD, ZERO_REWARD = "environment", "zero"
# Built-in rewards are listed by import path, so that a reward's libraries load only when it is used.
BUILT_IN = {
    "geo3k": "maths.geo3k",
    "math": "maths.correct",
    "boxed_format": "formats.boxed",
    "think_answer_format": "formats.think_answer",
    "multiple_choice": "choice.multiple_choice",
    "box_iou": "grounding.box_iou",
    "ui_action": "grounding.ui_action",
    "bertscore": "bertscore.BertScore",
    "data_source": "verl_scores.by_data_source",
    "judge": "judge.Judge",
    "remote": "remote.RemoteReward",
    ENVIRONMENT_REWARD: "environment.sum_of_turn_scores",
    ZERO_REWARD: "zero.zero",
    # These are ms-swift's names.
    "accuracy": "maths.accuracy",
    "format": "formats.think_answer",
    "cosine": "lengths.Cosine",
    "repetition": "lengths.Repetition",
    "soft_overlong": "lengths.SoftOverlong",
}
# The start of the error that `data_source` raises, which the plan makes a refusal.
UNKNOWN_SOURCE = "There is no reward for the data_source"


def load_built_in(name: str) -> Callable[..., Any]:
    return load_import_path(f"{__name__}.{BUILT_IN[name]}", "reward.functions")
