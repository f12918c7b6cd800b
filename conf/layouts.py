"""Reads layouts.yaml, which holds each model's default parallel layout by device and training strategy."""

import functools
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf


@functools.cache
def _table() -> dict[str, dict[str, dict[str, Any]]]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def layout_for(model: str, composed: DictConfig) -> DictConfig:
    """Returns the default layout settings for a choice of the `model` group.

    They are selected by the final device and strategy in `composed`. A CPU job or an unlisted model gets none.
    """
    layout = OmegaConf.create()
    if model not in _table() or composed.trainer.device == "cpu":
        return layout
    strategy = "megatron" if composed.actor_rollout_ref.actor.strategy == "megatron" else "fsdp2"
    for conditions, settings in _table()[model].items():
        if set(conditions.split()) <= {"any", composed.trainer.device, strategy}:
            for key, value in settings.items():
                OmegaConf.update(layout, key, value)
    return layout
