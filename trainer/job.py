"""A job that passed its checks, with what they loaded."""

from dataclasses import dataclass
from typing import Any

from conf.schema import Config
from trainer.data.dataset import Dataset, PromptStats
from trainer.data.prompts import PromptEncoder
from workers.models.loading.meta_model import MetaModel
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.reward.registry import RewardSpec


@dataclass(frozen=True)
class Job:
    config: Config
    models: dict[str, MetaModel]  # Of the actor, and of the critic if there is one.
    processor: Any
    encoder: PromptEncoder
    rewards: list[RewardSpec]
    train_rows: Dataset
    val_rows: Dataset

    @property
    def pretrained(self) -> PretrainedCheckpoint:
        return self.models["actor"].builder.pretrained

    @property
    def columns(self) -> frozenset[str]:
        return frozenset(self.train_rows.columns | self.val_rows.columns)

    @property
    def longest_prompt(self) -> int:
        return max(self.train_rows.longest_prompt, self.val_rows.longest_prompt)

    @property
    def prompts(self) -> PromptStats:
        return PromptStats.of(self.train_rows, self.val_rows)

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, len(self.train_rows))


def total_steps(config: Config, training_rows: int) -> int:
    trainer = config.trainer
    if trainer.val_only:
        return 0
    return trainer.total_training_steps or trainer.total_epochs * (training_rows // config.data.train_batch_size)
