"""Opens a job's reward model, decides how it runs, and derives its settings."""

import functools
import json
import logging
from dataclasses import dataclass, fields, replace
from typing import Any

from jinja2 import TemplateError

from conf.errors import ConfigError
from conf.layout_schema import FSDPConfig
from conf.model_schema import LoraConfig
from conf.reward_model_schema import KEY, REWARD_MODEL, RewardModelConfig, RewardServerConfig
from conf.schema import Config
from trainer.data.rows import Row
from trainer.layout.engine import engine_length
from trainer.layout.placement import pool_shapes, runs_on_driver_packages
from trainer.layout.specs import allows_compile, model_specs
from workers.device import Device
from workers.models.families import Family
from workers.models.loading.meta_model import MetaModel
from workers.reward_model.chat import ChatEncoder
from workers.reward_model.checkpoint import RewardCheckpoint
from workers.reward_model.grouped import RewardModelBuilder
from workers.reward_model.served import ServingJob, check_installed
from workers.specs.model import ModelSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RewardModel:
    """A reward model that has passed the checks which need no download of its weights."""

    checkpoint: RewardCheckpoint
    chat: ChatEncoder | None = None  # A served model has none.
    grouped: MetaModel | None = None  # It is set if the model reads the actor's tokens and pixels.
    why_text: str = ""  # Why a scalar-head model does not.

    def check_row(self, row: Row) -> None:
        """Raises ConfigError if the model is given text, and its template refuses the row's messages."""
        try:
            if self.chat and not self.grouped:
                self.chat.encode(row.messages, "A reply.")
        except TemplateError as error:
            raise ConfigError(
                f"The chat template of {self.checkpoint.path} rejects {row.where}: {error} Change the template, or the "
                "rows' messages."
            ) from None

    def check_weights(self) -> None:
        """Downloads the weights if need be, and raises ConfigError if they are unreadable or lack a needed head."""
        if self.chat:
            _ = self.checkpoint.head
        else:
            self.checkpoint.read_tensors(set())
        if self.grouped:
            self.grouped.check_weights()


def open_reward_model(config: Config, actor: Family, actor_processor: Any) -> RewardModel:
    """Reads the reward model's config and tokenizer. Without `actor_processor`, the two processors count as equal."""
    checkpoint = RewardCheckpoint(str(config.reward.reward_model.model_path))
    if config.reward.serves_model:
        _check_served(config, checkpoint)
        model = RewardModel(checkpoint)
    else:
        checkpoint.check_scalar_config()
        model = RewardModel(checkpoint, ChatEncoder(checkpoint.model.load_chat_tokenizer(), checkpoint.path))
        try:
            model = replace(model, grouped=MetaModel(_grouped_builder(config, actor, actor_processor)))
        except ConfigError as error:
            model = replace(model, why_text=str(error))
    if checkpoint.is_local:
        model.check_weights()
    _warn_of_ignored_keys(config, model)
    return model


def reward_model_spec(config: Config) -> ModelSpec:
    """Returns the reward model's spec, in which unset values follow the actor's."""
    section, actor = config.reward.reward_model, model_specs(config)["actor"]
    fsdp, dtype = section.fsdp_config, section.rollout.dtype
    dtype_name = fsdp.mixed_precision.param_dtype if dtype == "auto" else dtype
    device = Device.of_kind(config.trainer.device, dtype_name) if dtype_name else actor.device
    device = replace(device, allows_compile=allows_compile(config, fsdp))
    sequence_size = fsdp.ulysses_sequence_parallel_size or (1 if actor.megatron else actor.sequence_size)
    # No part counts as frozen, so the tower is sharded too, and its features do not crowd the actor's out of the cache.
    model = replace(actor.config, **vars(LoraConfig()), path=str(section.model_path), freeze=[])
    return ModelSpec(model, fsdp, device, sequence_size, config.trainer.seed, is_critic=True)


def serving_job(config: Config, model: RewardModel, longest_prompt: int) -> ServingJob:
    """Returns the settings of a served reward model that do not stand in its section of the config."""
    section, pools = config.reward.reward_model, pool_shapes(config)
    server = section.rollout
    wanted = max(server.prompt_length, engine_length(config, longest_prompt)) + server.response_length
    return ServingJob(
        engine=config.reward_engine,
        max_model_len=server.max_model_len or min(wanted, model.checkpoint.model.decoder.context_length),
        sleeps=server.free_cache_engine and not section.enable_resource_pool,
        ranks_per_node=pools.get(REWARD_MODEL, pools["actor"]).per_node,
    )


def check_reward_engine_installed(config: Config) -> None:
    """Raises ResourceUnavailable if a served model's engine is missing, where the workers use the driver's packages."""
    if config.reward.serves_model and runs_on_driver_packages(config):
        check_installed(config.reward_engine, config.reward.reward_model.rollout.python, config.trainer.device)


def _check_served(config: Config, checkpoint: RewardCheckpoint) -> None:
    model, reward = checkpoint.model, config.reward
    if model.is_classifier:
        advice = f"To score with it, add {REWARD_MODEL} to reward.functions."
        if reward.judges_with_served_model:
            raise ConfigError(f"{checkpoint.path} has a scalar head, so it cannot write a judge's verdict. {advice}")
        log.warning("%s has a scalar head, and counts only if a reward calls its server. %s", model.path, advice)
    else:
        model.load_chat_tokenizer()
    length, context = reward.reward_model.rollout.max_model_len, model.decoder.context_length
    if length and length > context:
        raise ConfigError(f"{KEY}.rollout.max_model_len={length} is over the model's context of {context}. Lower it.")


def _grouped_builder(config: Config, actor: Family, actor_processor: Any) -> RewardModelBuilder:
    """Returns the builder for the group path, or raises a ConfigError that says why the model cannot take that path."""
    try:
        builder = RewardModelBuilder(reward_model_spec(config))
    except ConfigError:
        raise ConfigError("it is not of a supported family") from None
    if not builder.pretrained.family.reads_prompts_of(actor):
        raise ConfigError("it is not of the actor's family")
    try:
        processor = builder.pretrained.load_processor(config.data.min_pixels, config.data.max_pixels)
    except ConfigError:
        raise ConfigError("its folder has no whole processor") from None
    if actor_processor:
        ours, actors = _processor_parts(processor), _processor_parts(actor_processor)
        if differing := [name for name in ours if ours[name] != actors[name]]:
            raise ConfigError(f"it differs from the actor in its {' and its '.join(differing)}")
    return builder


def _processor_parts(processor: Any) -> dict[str, Any]:
    """Returns all that decides a prompt's token ids and pixels. Padding and truncation are never applied."""
    tokenizer = json.loads(processor.tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    return {
        "tokenizer": tokenizer,
        "chat template": processor.chat_template or processor.tokenizer.chat_template,
        "image settings": processor.to_json_string(),
    }


def _warn_of_ignored_keys(config: Config, model: RewardModel) -> None:
    """Warns of keys that are set, and that only another kind or placement of reward model reads."""
    section = config.reward.reward_model
    changed = functools.partial(_changed_keys, section, RewardModelConfig())
    ignored = [] if section.enable_resource_pool else changed(["nnodes", "n_gpus_per_node"])
    if model.chat:
        names = [member.name for member in fields(section.rollout) if member.name not in ("dtype", "python")]
        ignored += [f"rollout.{name}" for name in _changed_keys(section.rollout, RewardServerConfig(), names)]
    else:
        ignored += changed(["fsdp_config", "micro_batch_size_per_gpu", "forward_max_token_len_per_gpu"])
        other_engines = vars(section.rollout.engine_kwargs).keys() - {config.reward_engine}
        ignored += [
            f"rollout.engine_kwargs.{name}" for name in other_engines if vars(section.rollout.engine_kwargs)[name]
        ]
    if model.why_text:
        read = ("param_offload", "offload_policy", "mixed_precision")
        names = [member.name for member in fields(FSDPConfig) if member.name not in read]
        ignored += [f"fsdp_config.{name}" for name in _changed_keys(section.fsdp_config, FSDPConfig(), names)]
    else:
        ignored += changed(["max_length"])
    if ignored:
        log.warning("For this reward model, these keys of %s have no effect: %s.", KEY, ", ".join(ignored))


def _changed_keys(section: object, defaults: object, names: list[str]) -> list[str]:
    return [name for name in names if getattr(section, name) != getattr(defaults, name)]
