"""Builds the messages that the driver sends to the reward workers."""

import os
from typing import Any

from conf.schema import Config
from trainer.data.images import decode_image
from trainer.data.media import Media
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from workers.batch import Group, Response
from workers.reward.messages import EpisodeSummary, RowContext, RunSettings, TokenizedGroup


def run_settings(
    config: Config, total_steps: int, columns: frozenset[str], control_token_ids: frozenset[int] = frozenset()
) -> RunSettings:
    return RunSettings(
        max_response_length=config.data.max_response_length,
        group_size=config.actor_rollout_ref.rollout.n,
        total_steps=total_steps,
        columns=columns,
        decode_image=decode_image,
        trl_inputs=config.reward.trl_inputs,
        control_token_ids=control_token_ids,
    )


def tokenized_group(encoder: PromptEncoder, row: Row, group: Group, step: int) -> TokenizedGroup:
    """Describes a group for the reward workers. The responses stay token ids, so the driver decodes nothing."""
    problem, responses = row_context(encoder, row, group.prompt.token_ids.tolist(), step), group.responses
    episodes = [EpisodeSummary(item.loss_mask, _episode_info(item)) for item in responses if item.turns]
    token_ids, truncated = [item.token_ids for item in responses], [item.truncated for item in responses]
    return TokenizedGroup(problem, token_ids, truncated, episodes)


def row_context(encoder: PromptEncoder, row: Row, prompt_ids: list[int], step: int) -> RowContext:
    return RowContext(
        where=row.where,
        data_source=row.data_source,
        answer=row.answer,
        extra_info=row.extra_info,
        columns=row.columns,
        media=row.media_columns,
        messages=row.messages,
        prompt=encoder.render(row),
        prompt_ids=prompt_ids,
        step=step,
        prefill=encoder.prefill(row),
        row=row.number,
        images=list(map(_absolute, row.images)),
        videos=[list(map(_absolute, video.media)) if video.fps else _absolute(video.media[0]) for video in row.videos],
    )


def _episode_info(response: Response) -> dict[str, Any]:
    """Returns what an episode adds to its row's `extra_info`, under verl's names."""
    turns = response.turns
    turn_scores = [turn.reward for turn in turns if turn.reward is not None]
    tool_rewards = [call.reward for turn in turns for call in turn.calls if call.reward is not None]
    further = {name: value for turn in turns for name, value in turn.info.items()}
    # An environment without tools stands in their place, so a reward that reads either name finds its rewards.
    tool_rewards = tool_rewards if any(turn.calls for turn in turns) else turn_scores
    return further | {"num_turns": response.num_turns, "tool_rewards": tool_rewards, "turn_scores": turn_scores}


def _absolute(media: Media) -> Media:
    return os.path.abspath(media) if isinstance(media, str) else media
