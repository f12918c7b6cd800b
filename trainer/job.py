"""Everything that is checked and loaded before a worker starts."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from conf.errors import Refusal
from conf.layout_schema import FSDPConfig
from conf.schema import Config, LoraConfig
from trainer.algorithms.advantages import find_estimator
from trainer.algorithms.losses import find_policy_loss
from trainer.data.dataset import Dataset
from trainer.data.prompts import PromptEncoder
from trainer.data.selection import open_parts
from trainer.engine_checks import check_engine, check_room_for_responses
from trainer.layout import check_parallel_sizes, check_strategies
from trainer.placement import check_local_hardware
from workers.models.checkpoint import Checkpoint
from workers.models.outline import ModelOutline
from workers.models.source import ModelSource
from workers.reward.catalog import RewardSpec, resolve_rewards
from workers.user_code import load_function

log = logging.getLogger(__name__)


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
    def total_steps(self) -> int:
        if self.config.trainer.val_only:
            return 0
        per_epoch = len(self.train_rows) // self.config.data.train_batch_size
        return self.config.trainer.total_training_steps or self.config.trainer.total_epochs * per_epoch


def check_job(config: Config) -> Job:
    """Cheap checks come first, and the download of the weights last."""
    data = config.data
    check_local_hardware(config)
    if data.prepare.path:
        load_function(data.prepare.path, data.prepare.name, "data.prepare.path or .name")()
    only_val_files = config.trainer.val_only and not data.val_ratio
    if not data.train_files and not only_val_files:
        raise Refusal("No training data is set. Set data.train_files, or try recipe=quickstart.")
    rewards = resolve_rewards(config.reward)
    train_parts, val_parts = open_parts(data, with_training=not only_val_files)
    find_estimator(config.algorithm.adv_estimator)
    find_policy_loss(config.actor_rollout_ref.actor.policy_loss.loss_mode)
    models = _outline_models(config)
    check_strategies(config, models)
    check_parallel_sizes(config, models)
    check_engine(config, models["actor"])
    checkpoint = models["actor"].source.checkpoint
    processor = checkpoint.load_processor(data.min_pixels, data.max_pixels)
    encoder = PromptEncoder(processor, checkpoint.family, data)
    train_rows = Dataset([] if config.trainer.val_only else train_parts, data, encoder)
    job = Job(config, models, processor, encoder, rewards, train_rows, Dataset(val_parts, data, encoder))
    _check_row_counts(job)
    _check_routes(job)
    check_room_for_responses(config, models["actor"], job.longest_prompt)
    _warn_of_idle_settings(job)
    for model in models.values():
        model.check_weights()
    return job


def _outline_models(config: Config) -> dict[str, ModelOutline]:
    sources = {"actor": ModelSource(config.actor_rollout_ref.model, config.trainer.seed)}
    if config.needs_critic:
        sources["critic"] = ModelSource(config.critic_model, config.trainer.seed, is_critic=True)
        actor, critic = (source.checkpoint for source in sources.values())
        if not critic.family.reads_prompts_of(actor.family):
            raise Refusal(
                f"The critic {critic.path} cannot read the prompts of {actor.path}. "
                "Set critic.model.path to a model of the actor's family and tokenizer, or to null."
            )
    return {role: ModelOutline(source) for role, source in sources.items()}


def _check_row_counts(job: Job) -> None:
    data = job.config.data
    for name, rows in (("training", job.train_rows), ("validation", job.val_rows)):
        overlong, bad = rows.dropped["overlong"], rows.dropped["bad"]
        if rows.parts and not len(rows):
            raise Refusal(
                f"No {name} row is left: {overlong} are over data.max_prompt_length={data.max_prompt_length}, and "
                f"{bad} are bad. Raise that limit, or set data.skip_bad_rows=false to see why."
            )
        if overlong:
            log.warning("Dropped %d %s rows over data.max_prompt_length=%d.", overlong, name, data.max_prompt_length)
        if bad:
            log.warning("Skipped %d bad %s rows.", bad, name)
    if len(job.train_rows) < data.train_batch_size and not job.config.trainer.val_only:
        raise Refusal(
            f"data.train_batch_size={data.train_batch_size} is more than the {len(job.train_rows)} training rows. "
            "Lower it, or add rows."
        )


def _check_routes(job: Job) -> None:
    for spec in job.rewards:
        for column in spec.route.keys() - job.columns - {"data_source"}:
            raise Refusal(
                f"reward.routes.{spec.label}.{column} would switch that reward off: no row has the column. "
                f"Route by one of {', '.join(sorted(job.columns | {'data_source'}))}."
            )


def _warn_of_idle_settings(job: Job) -> None:
    actor = job.config.actor_rollout_ref.actor
    if job.config.trainer.critic_warmup > job.total_steps > 0:
        log.warning("The run ends before trainer.critic_warmup does, so the actor will not train.")
    for model in (outline.source for outline in job.models.values()):
        if not model.adapters and replace(model.config, **vars(LoraConfig())) != model.config:
            log.warning("All weights train, and the LoRA keys have no effect, unless %s.lora_rank is set.", model.key)
    if job.config.reference_is_actor and job.config.actor_rollout_ref.ref.fsdp_config != FSDPConfig():
        log.warning("Under LoRA the reference is the actor's own model, so ref.fsdp_config has no effect.")
    bounds = (actor.clip_ratio_low, actor.clip_ratio_high)
    if None not in bounds and actor.clip_ratio not in (0.2, *bounds):
        log.warning("As in verl, clip_ratio has no effect unless clip_ratio_low or clip_ratio_high is null.")
