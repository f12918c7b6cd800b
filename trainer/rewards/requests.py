"""Builds the messages that the driver sends to the reward workers."""

from conf.schema import Config
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from workers.batch import Group
from workers.reward.messages import RowContext, RunSettings, TokenizedGroup


def run_settings(config: Config, total_steps: int, columns: frozenset[str]) -> RunSettings:
    return RunSettings(config.data.max_response_length, config.actor_rollout_ref.rollout.n, total_steps, columns)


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
    )
    responses = group.responses
    return TokenizedGroup(problem, [item.token_ids for item in responses], [item.truncated for item in responses])
