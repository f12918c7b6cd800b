"""Turns what Hydra composed into the typed `Config`, and refuses values that cannot work."""

import os
from collections.abc import Iterator
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from conf.errors import Refusal
from conf.schema import MODEL_PARTS, Config
from conf.setting import walk

MODULE_PREFIX = "pkg://"


def build_config(composed: DictConfig) -> Config:
    config = cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), composed)))
    config.data.train_files = _as_list(config.data.train_files)
    config.data.val_files = _as_list(config.data.val_files)
    _make_paths_absolute(config)
    problems = list(_broken_rules(config)) or list(_conflicts(config))
    if problems:
        raise Refusal("\n".join(problems))
    return config


def _as_list(files: Any) -> list[str]:
    if not files:
        return []
    return [str(file) for file in files] if isinstance(files, list) else [str(files)]


def _make_paths_absolute(config: Config) -> None:
    """Workers of a joined cluster have another working folder."""

    def absolute(path: str) -> str:
        return path if path.startswith(MODULE_PREFIX) else os.path.abspath(os.path.expanduser(path))

    for _, holder, member in walk(config):
        value = getattr(holder, member.name)
        if member.metadata["rule"].is_path and value:
            setattr(holder, member.name, list(map(absolute, value)) if isinstance(value, list) else absolute(value))
    model = config.actor_rollout_ref.model
    # Anything else may be a hub id.
    if model.path.startswith((".", "~")) or os.path.exists(model.path):
        model.path = absolute(model.path)


def _broken_rules(config: Config) -> Iterator[str]:
    for key, holder, member in walk(config):
        value = getattr(holder, member.name)
        if expected := member.metadata["rule"].unmet_by(value):
            yield f"{key}={value} is not allowed. Make it {expected}."


def _conflicts(config: Config) -> Iterator[str]:
    data, model, actor = config.data, config.actor_rollout_ref.model, config.actor_rollout_ref.actor
    if data.train_batch_size > actor.ppo_mini_batch_size and data.train_batch_size % actor.ppo_mini_batch_size:
        yield (
            f"data.train_batch_size={data.train_batch_size} does not split into mini-batches of "
            f"{actor.ppo_mini_batch_size} prompts. Set actor_rollout_ref.actor.ppo_mini_batch_size to a divisor of it."
        )
    if set(model.freeze) == set(MODEL_PARTS):
        yield "actor_rollout_ref.model.freeze lists every part, so nothing would train. Remove one."
    if len(actor.optim.betas) != 2:
        yield f"actor_rollout_ref.actor.optim.betas={actor.optim.betas} needs two values, such as [0.9,0.999]."
    if data.min_pixels and data.max_pixels and data.min_pixels > data.max_pixels:
        yield f"data.min_pixels={data.min_pixels} is above data.max_pixels={data.max_pixels}. Lower it."
    trainer = config.trainer
    if not trainer.default_local_dir:
        yield "trainer.default_local_dir is empty. Name the folder that the run should write."
    if trainer.rollout_data_dir and trainer.rollout_data_dir == trainer.validation_data_dir:
        yield "trainer.rollout_data_dir and trainer.validation_data_dir would overwrite each other. Use two folders."
