"""DAPO's two rules on rewards: the overlong penalty and the filter of tied groups."""

from dataclasses import replace

from conf.errors import RunFailure
from conf.reward_schema import RewardShapingConfig
from trainer.experience import Rollout

_SCORE_NAMES = (None, "reward", "score", "seq_reward")


def with_overlong_penalty(rollout: Rollout, config: RewardShapingConfig, max_response_length: int) -> Rollout:
    buffer = config.overlong_buffer_cfg
    if not buffer.enable:
        return rollout
    free_length = (config.max_resp_len or max_response_length) - buffer.len
    rewards = []
    for response, reward in zip(rollout.group.responses, rollout.rewards, strict=True):
        penalty = min(0.0, -buffer.penalty_factor * (len(response) - free_length) / buffer.len)
        logged = {"overlong_reward": penalty, "overlong": float(penalty < 0)} if buffer.log else {}
        rewards.append(replace(reward, score=reward.score + penalty, details={**reward.details, **logged}))
    return replace(rollout, rewards=rewards)


def is_tied(rollout: Rollout, metric: str | None) -> bool:
    """A group of one never is."""
    values = [
        reward.score if metric in _SCORE_NAMES else reward.details.get(str(metric), 0.0 if reward.failed else None)
        for reward in rollout.rewards
    ]
    if None in values:
        known = ", ".join(["reward", *rollout.rewards[0].details])
        raise RunFailure(
            f"The reward gave no {metric} for {rollout.row.where}. "
            f"Set algorithm.filter_groups.metric to one of {known}."
        )
    return len(values) > 1 and len(set(values)) == 1
