"""Reward shaping: DAPO's penalty on overlong responses."""

from collections.abc import Iterable
from dataclasses import replace

from conf.algorithm_schema import OVERLONG_REWARD
from conf.reward_schema import RewardShapingConfig
from trainer.experience import Sample


def apply_overlong_penalty(samples: Iterable[Sample], config: RewardShapingConfig, max_response_length: int) -> None:
    """Lowers each score in proportion to how far the response reaches into the buffer before the length limit."""
    buffer = config.overlong_buffer_cfg
    if not buffer.enable:
        return
    free_length = (config.max_resp_len or max_response_length) - buffer.len
    for sample in samples:
        penalty = min(0.0, -buffer.penalty_factor * (sample.response.sampled_tokens - free_length) / buffer.len)
        logged = {OVERLONG_REWARD: penalty, "overlong": float(penalty < 0)} if buffer.log else {}
        reward = replace(sample.reward, score_before_penalty=sample.reward.score, overlong_penalty=penalty)
        sample.reward = replace(reward, score=reward.score + penalty, details=reward.details | logged)
