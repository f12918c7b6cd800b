"""A job that passed its checks, with what they loaded."""

from dataclasses import dataclass
from typing import Any

from conf.schema import Config
from trainer.data.dataset import Dataset
from trainer.data.prompts import PromptEncoder
from trainer.plan.layout_check import Prompts
from trainer.plan.survey import Survey, total_steps
from trainer.plan.trial import try_rewards
from workers.models.checkpoint import Checkpoint
from workers.models.outline import ModelOutline
from workers.reward.catalog import RewardSpec


@dataclass(frozen=True)
class Job:
    config: Config
    models: dict[str, ModelOutline]  # Of the actor, and of the critic if there is one.
    processor: Any
    encoder: PromptEncoder
    rewards: list[RewardSpec]
    train_rows: Dataset
    val_rows: Dataset

    @property
    def checkpoint(self) -> Checkpoint:
        return self.models["actor"].source.checkpoint

    @property
    def columns(self) -> frozenset[str]:
        return frozenset(self.train_rows.columns | self.val_rows.columns)

    @property
    def longest_prompt(self) -> int:
        return max(self.train_rows.longest_prompt, self.val_rows.longest_prompt)

    @property
    def prompts(self) -> Prompts:
        return Prompts.of(self.train_rows, self.val_rows)

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, len(self.train_rows))


def check_job(config: Config) -> Job:
    """The download of the weights comes last."""
    survey = Survey(config, strict=True)
    # A CPU reserves nothing, and its first step calls the rewards soon enough.
    if config.trainer.device != "cpu" and not survey.findings.problems:
        try_rewards(survey)
    survey.findings.refuse_if_any()
    assert survey.models and survey.encoder and survey.rewards and survey.rows
    for model in survey.models.values():
        model.check_weights()
    return Job(config, survey.models, survey.processor, survey.encoder, survey.rewards, *survey.rows)
