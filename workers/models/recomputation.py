"""Turns activation checkpointing on for as many of a model's layers as the config says."""

from typing import Any

from conf.model_schema import ModelConfig
from workers.models.families import Family


def enable_recomputation(model: Any, family: Family, config: ModelConfig) -> None:
    """Has the backward pass recompute the first decoder layers, and the same fraction of the tower's blocks.

    The later ones keep their activations, since those are freed before the first recomputation needs memory.
    """
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # Only reentrant checkpointing needs that.
    stack: Any
    for stack in family.layers(model):
        for layer in stack[config.recomputed(len(stack), family.decoder.layers) :]:
            layer.gradient_checkpointing = False
