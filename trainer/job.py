"""The `Job`: a frozen config that has passed its checks, with the data and model descriptions that they loaded."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from conf.schema import Config
from trainer.data.dataset import Dataset, PromptStats
from trainer.data.prompts import PromptEncoder
from trainer.layout.reward_model import RewardModel
from workers.environments.messages import EnvironmentInfo
from workers.models.loading.meta_model import MetaModel
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.reward.registry import RewardSpec


@dataclass(frozen=True)
class Job:
    """All that the driver knows about a run before any worker starts."""

    config: Config
    models: dict[str, MetaModel]  # The actor's model, and the critic's if there is one, without weights.
    processor: Any
    encoder: PromptEncoder
    rewards: list[RewardSpec]
    train_rows: Dataset
    val_rows: Dataset
    reward_model: RewardModel | None = None
    environment: EnvironmentInfo | None = None  # It is set if responses are episodes.
    teachers: dict[str, MetaModel] = field(default_factory=dict)  # By `teacher:NAME`.

    @property
    def all_models(self) -> dict[str, MetaModel]:
        """The models that train, and the teachers."""
        return self.models | self.teachers

    @property
    def make_encoder(self) -> Callable[[], PromptEncoder]:
        """A function that a worker can be sent, and that builds an encoder like the job's."""
        encoder = self.encoder
        # The family comes first, since unpickling a user's loads the file that may define the processor's class.
        arguments = {"family": encoder.family, "processor": self.processor, "agents": encoder.agents}
        return functools.partial(type(encoder), config=self.config.data, **arguments, **encoder.options)

    @property
    def pretrained(self) -> PretrainedCheckpoint:
        return self.models["actor"].builder.pretrained

    @property
    def columns(self) -> frozenset[str]:
        return frozenset(self.train_rows.columns | self.val_rows.columns)

    @property
    def longest_prompt(self) -> int:
        """The most tokens that a group's prompt has. An environment's reset may fill the limit."""
        return self.prompts.longest

    @property
    def prompts(self) -> PromptStats:
        return prompt_stats(self.config, self.environment, self.train_rows, self.val_rows)

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, len(self.train_rows))


def prompt_stats(config: Config, environment: EnvironmentInfo | None, *datasets: Dataset) -> PromptStats:
    """Returns the lengths of the groups' prompts. An environment's reset may fill the limit, and with images."""
    stats = PromptStats.from_datasets(*datasets)
    if not (environment and environment.has_reset):
        return stats
    limit, total = config.data.max_prompt_length, config.actor_rollout_ref.rollout.max_model_len
    longest = max(stats.longest, min(limit, total - 1) if total else limit)
    return PromptStats(longest, longest)


def total_steps(config: Config, training_rows: int) -> int:
    """Returns the number of steps: `total_training_steps` if it is set, and otherwise the epochs' whole batches."""
    trainer = config.trainer
    if trainer.val_only:
        return 0
    rows_per_step = max(config.data.train_batch_size, config.data.rows_per_draw)
    return trainer.total_training_steps or trainer.total_epochs * (training_rows // rows_per_step)
