"""Turns a training job's config into that of its generation alone, and keeps the two commands' keys apart."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

from conf.actor_schema import ActorConfig
from conf.algorithm_schema import AlgorithmConfig
from conf.commands import command
from conf.distillation_schema import DistillationConfig
from conf.episode_schema import KEY as MULTI_TURN
from conf.errors import ConfigError
from conf.frozen import with_values
from conf.generate_schema import GenerateConfig
from conf.model_schema import LoraConfig
from conf.rollout_schema import ValidationSamplingConfig
from conf.schema import Config, CriticConfig, RefConfig
from conf.trainer_schema import TrainerModeConfig

OUTPUT_SUFFIXES = (".parquet", ".jsonl")
_MODEL, _ACTOR, _ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout"))


def has_generation_keys(config: Config) -> bool:
    return bool(config.data.output_path) or config.generate != GenerateConfig()


def refuse_generation_keys(config: Config) -> None:
    """Raises ConfigError if a training job has a key that it would ignore."""
    if has_generation_keys(config):
        raise ConfigError(
            f"Only `{command('generate')}` reads data.output_path and the keys under generate. "
            "Run that command, or remove them."
        )


def refuse_sweep(runs: list[Config]) -> None:
    if len(runs) > 1:
        raise ConfigError("A sweep's runs would all write data.output_path. Run one command for each.")


def has_rewards(config: Config) -> bool:
    return bool(config.reward.functions or config.reward.custom_reward_function.path)


def for_generation(config: Config, typed: Collection[str]) -> Config:
    """Returns the config of a job that only validates, on the rows to answer and with the sampling that they get.

    All that only training reads is neutral in it, so that no check or role acts on that. `typed` has the keys that the
    command line sets.
    """
    names_only_val_files = "data.val_files" in typed and "data.train_files" not in typed
    config, data = copy.deepcopy(config), config.data
    split = config.generate.split or ("val" if names_only_val_files or not data.train_files else "train")
    if problems := list(_problems(config, split)):
        raise ConfigError("\n".join(problems))
    changes = {"generate.split": split, **_without_training(config), **_sampling(config, split)}
    if split == "train":
        changes["data.val_files"] = data.train_files
    if not has_rewards(config):
        changes["data.require_answer"] = False
    if config.generate.responses_key:  # No engine starts, and this is the one that needs no installing.
        changes[f"{_ROLLOUT}.name"] = "native"
    return with_values(config, changes)


def _problems(config: Config, split: str) -> Iterator[str]:
    data, settings, has_episodes = config.data, config.generate, config.actor_rollout_ref.rollout.multi_turn.is_on
    if not (data.output_path or "").lower().endswith(OUTPUT_SUFFIXES):
        yield f"Set data.output_path to a new file that ends in {' or '.join(OUTPUT_SUFFIXES)}."
    if not (data.train_files if split == "train" else data.val_files or (data.val_ratio and data.train_files)):
        yield f"There are no rows to answer. Set data.{split}_files."
    if settings.min_pass_rate > settings.max_pass_rate:
        yield "generate.min_pass_rate is above generate.max_pass_rate, so no row would be kept. Lower it."
    if settings.min_score is not None and not settings.writes_conversations:
        yield "generate.min_score chooses among responses. Set generate.output=sft, or use generate.min_pass_rate."
    if settings.keep_best > 1 and settings.output != "sft":
        yield "generate.keep_best chooses among responses. Set generate.output=sft, or remove it."
    judges = settings.filters_by_pass_rate or settings.drop_blind or settings.min_score is not None
    if not has_rewards(config) and (judges or settings.responses_key or settings.output == "pairs"):
        yield "Scoring and filtering need a reward, and reward.functions is empty. Name one."
    if settings.responses_key and settings.drop_blind:
        yield "generate.drop_blind needs a model's responses, and generate.responses_key starts none. Remove one."
    if has_episodes and (settings.responses_key or settings.output == "pairs"):
        yield f"generate.responses_key and generate.output=pairs take single replies. Set {MULTI_TURN}.enable=false."


def _without_training(config: Config) -> dict[str, Any]:
    roles = config.actor_rollout_ref
    actor, rollout, model = roles.actor, roles.rollout, roles.model
    dtype = actor.megatron.dtype or actor.fsdp_config.mixed_precision.param_dtype
    changes: dict[str, Any] = {
        "algorithm": AlgorithmConfig(),
        "critic": CriticConfig(),
        "distillation": DistillationConfig(),
        "actor_rollout_ref.ref": RefConfig(),
        _ACTOR: ActorConfig(ppo_mini_batch_size=config.data.train_batch_size),
        f"{_ACTOR}.fsdp_config.mixed_precision.param_dtype": dtype,
        f"{_ACTOR}.fsdp_config.full_determinism": config.is_deterministic,
        f"{_ACTOR}.fsdp_config.use_torch_compile": actor.fsdp_config.use_torch_compile,
        f"{_MODEL}.freeze": [],  # A frozen tower would fill a cache with features that nothing reads again.
        f"{_ROLLOUT}.partial_tokens": None,
        f"{_ROLLOUT}.enable_rollout_routing_replay": False,
        "data.gen_batch_size": None,
        "trainer.val_only": True,
        "trainer.v1": TrainerModeConfig(),
        "trainer.critic_warmup": 0,
        "trainer.logger": [],
    }
    if not model.lora_adapter_path:  # New adapters change nothing.
        changes |= without_adapters()
    if not roles.hybrid_engine:  # The engine keeps the devices that it has in training.
        changes["trainer.nnodes"] = rollout.nnodes or 1
        changes["trainer.n_gpus_per_node"] = rollout.n_gpus_per_node or config.trainer.n_gpus_per_node
        changes |= {"actor_rollout_ref.hybrid_engine": True, f"{_ROLLOUT}.nnodes": 0}
        changes[f"{_ROLLOUT}.n_gpus_per_node"] = None
    return changes


def without_adapters() -> dict[str, Any]:
    return {f"{_MODEL}.{name}": value for name, value in vars(LoraConfig()).items()}


def _sampling(config: Config, split: str) -> dict[str, Any]:
    """Gives the keys of training's and of validation's sampling the same values: those of the split."""
    rollout = config.actor_rollout_ref.rollout
    if split == "train":
        cuts = rollout.top_k, rollout.top_p, rollout.min_p
        own = ValidationSamplingConfig(rollout.n, None, True, rollout.temperature, *cuts)
        return {f"{_ROLLOUT}.val_kwargs": own}
    own = rollout.val_kwargs
    values = {"n": own.n, "temperature": own.temperature * own.do_sample, "top_k": own.top_k, "top_p": own.top_p}
    values |= {"min_p": own.min_p, "repetition_penalty": 1.0, "ignore_eos": False}
    length = {"data.max_response_length": own.max_response_length or config.data.max_response_length}
    return {f"{_ROLLOUT}.{name}": value for name, value in values.items()} | length
