"""Estimates the memory of the teachers, and what their distributions add to the student's update, in bytes."""

from dataclasses import replace

from conf.distillation_schema import TEACHER
from conf.schema import Config
from trainer.layout.specs import micro_batch_limits
from trainer.plan.activations import Lengths, PackedShape
from trainer.plan.footprints import Footprint, MemoryUse, model_footprint
from trainer.plan.models import ModelSize, teachers_among
from workers.cluster.group import PoolShape
from workers.models.distributions import CHUNK_DIVISOR
from workers.specs.model import ModelSpec

# How many fp32 tensors of [chunk, vocabulary] a divergence and its gradient take at once, and how many of a whole
# `logits_chunk_size` the actor's footprint has counted.
DIVERGENCE_COPIES, _COUNTED_COPIES = 14, 2


def teachers_footprint(
    config: Config, spec: ModelSpec, models: dict[str, ModelSize], pool: PoolShape, lengths: Lengths
) -> Footprint:
    """Returns the footprint of all teachers together. One works at a time, and any of them may get the whole batch."""
    teachers = teachers_among(models)
    each = [model_footprint(config, TEACHER, spec, model, pool.ranks, lengths) for model in teachers]
    busiest = max(each, key=lambda own: own.working.total - own.idle.total)
    working = sum((own.working if own is busiest else own.idle for own in each), MemoryUse())
    tokens = config.data.train_batch_size * _taught_tokens(config, lengths, config.actor_rollout_ref.rollout.n)
    stored = tokens * _bytes_per_token(config, spec, teachers) / pool.ranks
    stored += _head_bytes(config, spec, models) / pool.per_node
    return Footprint(working, sum((own.idle for own in each), MemoryUse()), stored + sum(own.host for own in each))


def as_student(
    actor: Footprint, config: Config, specs: dict[str, ModelSpec], models: dict[str, ModelSize], lengths: Lengths
) -> Footprint:
    """Adds to the actor's footprint the teachers' heads, a micro-batch's distributions, and the divergence's logits."""
    if not config.distillation.distillation_loss.compares_distributions:
        return actor
    spec, limit, n = specs["actor"], micro_batch_limits(config)["actor"], config.actor_rollout_ref.rollout.n
    packed = PackedShape.largest(spec, limit, lengths, config.data.train_batch_size, n)
    tokens, chunk = packed.prompts * _taught_tokens(config, lengths, packed.responses), spec.config.logits_chunk_size
    rows = DIVERGENCE_COPIES * min(tokens, chunk / CHUNK_DIVISOR) - _COUNTED_COPIES * min(tokens, chunk)
    logits = 4 * rows * models["actor"].decoder.vocab_size
    targets = tokens * _bytes_per_token(config, specs[TEACHER], teachers_among(models)) / spec.sequence_size
    added = MemoryUse(weights=_head_bytes(config, specs[TEACHER], models), activations=logits + targets)
    return replace(actor, working=actor.working + added)


def _taught_tokens(config: Config, lengths: Lengths, responses: int) -> int:
    """Returns the most tokens with loss after one prompt. A row's reply may fill nearly its whole conversation."""
    return max(responses * lengths.response, lengths.prompt * config.distills_on_replies)


def _bytes_per_token(config: Config, spec: ModelSpec, teachers: list[ModelSize]) -> int:
    loss = config.distillation.distillation_loss
    if loss.loss_mode == "jsd":
        return max(model.decoder.hidden_size for model in teachers) * spec.device.compute_dtype.itemsize
    return 8 * (loss.kept_tokens or 0)


def _head_bytes(config: Config, spec: ModelSpec, models: dict[str, ModelSize]) -> int:
    if config.distillation.distillation_loss.loss_mode != "jsd":
        return 0
    width = sum(model.decoder.hidden_size for model in teachers_among(models))
    return width * models["actor"].decoder.vocab_size * spec.device.compute_dtype.itemsize
