"""Bounds what episodes and carried groups add to a job's memory. It needs only the config and the model's family."""

import math
from dataclasses import dataclass
from typing import Self

from conf.schema import Config
from trainer.plan.hardware import GIB
from workers.models.families import Family

# A worker holds PyTorch, Transformers and the processor. A forked process shares most of its pages with its parent.
_WORKER_BYTES, _PROCESS_BYTES = GIB, 4 * 2**20


def tail_image_tokens(config: Config, family: Family, response: int, observations: int | None = None) -> int:
    """Returns the most image tokens in a response of this length, or in so many of its observations.

    An observation is taken to have one picture for each call that may run, as large as `data.max_pixels` allows.
    """
    turns, max_pixels = config.actor_rollout_ref.rollout.multi_turn, config.data.max_pixels
    if not (turns.is_on and family.reads_images and config.generates):
        return 0
    if observations is None and turns.max_turns:
        # What an environment's reset gives to one episode alone comes before that episode's first turn.
        observations = turns.max_turns - 1 + bool(turns.environment)
    if observations is None:
        return response
    picture = response
    if max_pixels and family.has_dynamic_resolution:
        picture = math.ceil(max_pixels / (family.vision.patch_size * family.merge_size) ** 2)
    return min(response, observations * turns.max_parallel_calls * picture)


@dataclass(frozen=True)
class GroupCounts:
    """The most groups that a job has at once, if responses reach their limit."""

    drawn: int  # Those that a step draws in one round.
    generating: int  # Those that the engine is given at once.
    held: int  # Those that have been drawn, and whose update is not over.

    @classmethod
    def from_config(cls, config: Config) -> Self:
        data, rollout, modes = config.data, config.actor_rollout_ref.rollout, config.trainer.v1
        batch, draw, turns = data.train_batch_size, data.rows_per_draw, rollout.multi_turn
        drawn, steps = math.ceil(batch / draw) * draw, 1
        if modes.batches_ahead:
            steps = modes.batches_ahead + (not config.is_async)
        elif rollout.partial_tokens:
            sampled = data.max_response_length
            if turns.is_on and turns.max_turns and turns.max_tokens_per_turn:
                sampled = min(sampled, turns.max_turns * turns.max_tokens_per_turn)
            steps = math.ceil(sampled / rollout.partial_tokens)
            if modes.sampler.max_off_policy_strategy == "wait":
                steps = min(steps, modes.sampler.max_off_policy_threshold or steps)
        # A step draws as long as it lacks one group, so all the others may be there from an earlier draw.
        earlier = batch - 1 if config.algorithm.filter_groups.enable or draw != batch else 0
        return cls(drawn, steps * drawn, steps * drawn + earlier + batch * config.is_async)


def environment_bytes(config: Config, prompt_pixels: float) -> float:
    """Returns the host memory of all environment workers and their processes, without the user's own objects.

    Each process is taken to hold its row's pictures, which have `prompt_pixels` bytes.
    """
    rollout = config.actor_rollout_ref.rollout
    if not (turns := rollout.multi_turn).is_on or not config.generates:
        return 0
    episodes = GroupCounts.from_config(config).generating * rollout.n
    processes = episodes if turns.environment else min(episodes, turns.max_concurrent)
    workers = min(rollout.agent.num_workers, turns.max_concurrent) if config.trainer.executor == "ray" else 0
    return workers * _WORKER_BYTES + processes * (_PROCESS_BYTES + prompt_pixels)
