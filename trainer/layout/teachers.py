"""Derives the teachers' model spec from the config, and finds the teacher of a row."""

from dataclasses import replace

from conf.distillation_schema import DistillationConfig
from conf.model_schema import LoraConfig
from conf.schema import Config
from trainer.data.rows import Row
from trainer.layout.specs import allows_compile, model_specs
from workers.device import Device
from workers.specs.model import ModelSpec


def teacher_spec(config: Config) -> ModelSpec:
    """Returns the spec that all teachers have, without a path. Unset values follow the actor's."""
    fsdp, actor = config.distillation.fsdp_config, model_specs(config)["actor"]
    dtype = fsdp.mixed_precision.param_dtype
    device = Device.of_kind(config.trainer.device, dtype) if dtype else actor.device
    device = replace(device, allows_compile=allows_compile(config, fsdp))
    sequence_size = fsdp.ulysses_sequence_parallel_size or (1 if actor.megatron else actor.sequence_size)
    # No part counts as frozen, so the tower is sharded too, and its features do not crowd the actor's out of the cache.
    model = replace(actor.config, **vars(LoraConfig()), path="", freeze=[])
    return ModelSpec(model, fsdp, device, sequence_size, config.trainer.seed)


def routing_value(config: DistillationConfig, row: Row) -> str | None:
    """Returns the row's value in the column `teacher_key`, which may also be an entry of its `extra_info`."""
    value = {**row.extra_info, **row.columns, "data_source": row.data_source}.get(config.teacher_key)
    return None if value is None else str(value)


def teacher_of(config: DistillationConfig, row: Row) -> str | None:
    """Returns the name of the row's teacher, or None if it has none. A single teacher teaches every row."""
    if len(config.paths) == 1:
        return next(iter(config.paths))
    value = routing_value(config, row)
    return None if value is None else config.routes.get(value)
