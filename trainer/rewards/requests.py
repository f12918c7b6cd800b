"""Builds the messages that the driver sends to the reward workers."""

import os

from conf.schema import Config
from trainer.data.images import decode_image
from trainer.data.media import Media
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from workers.batch import Group
from workers.reward.messages import RowContext, RunSettings, TokenizedGroup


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
    problem = RowContext(
        where=row.where,
        data_source=row.data_source,
        answer=row.answer,
        extra_info=row.extra_info,
        columns=row.columns,
        media=row.media_columns,
        messages=row.messages,
        prompt=encoder.render(row),
        prompt_ids=group.prompt.token_ids.tolist(),
        step=step,
        prefill=encoder.prefill(row),
        row=row.number,
        images=list(map(_absolute, row.images)),
        videos=[list(map(_absolute, video.media)) if video.fps else _absolute(video.media[0]) for video in row.videos],
    )
    responses = group.responses
    return TokenizedGroup(problem, [item.token_ids for item in responses], [item.truncated for item in responses])


def _absolute(media: Media) -> Media:
    return os.path.abspath(media) if isinstance(media, str) else media
