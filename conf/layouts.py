"""Reads layouts.yaml: the settings that a model takes on a kind of device, under a strategy."""

import functools
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf


@functools.cache
def _table() -> dict[str, dict[str, dict[str, Any]]]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def layout_for(model: str, composed: DictConfig) -> DictConfig:
    """`model` is the group's choice. The device and the strategy are those that `composed` ended up with."""
    layout = OmegaConf.create()
    if model not in _table() or composed.trainer.device == "cpu":
        return layout
    strategy = "megatron" if composed.actor_rollout_ref.actor.strategy == "megatron" else "fsdp2"
    for words, settings in _table()[model].items():
        if set(words.split()) <= {"any", composed.trainer.device, strategy}:
            for key, value in settings.items():
                OmegaConf.update(layout, key, value)
    return layout
