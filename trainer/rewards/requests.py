"""What the reward workers are told about a group. Only here do responses become text."""

from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from workers.batch import Group
from workers.reward.messages import Problem, RewardRequest


def requests_for(encoder: PromptEncoder, row: Row, group: Group, step: int) -> list[RewardRequest]:
    problem = Problem(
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
    )
    return [
        RewardRequest(
            problem,
            response=encoder.decode(response.token_ids),
            raw_response=encoder.decode(response.token_ids, keep_special=True),
            response_ids=response.token_ids,
            truncated=response.truncated,
        )
        for response in group.responses
    ]
