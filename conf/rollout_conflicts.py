"""Finds conflicts among the settings of episodes, and of generation that runs ahead or spans several steps."""

import math
from collections.abc import Iterator

from conf.episode_schema import KEY, TOOL_AGENT
from conf.schema import Config

_MODE, _PARTIAL = "trainer.v1.trainer_mode", "actor_rollout_ref.rollout.partial_tokens"
_SAMPLER = "trainer.v1.sampler"


def episode_conflicts(config: Config) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    turns = rollout.multi_turn
    if not turns.is_on and (turns.enable or (rollout.agent.default_agent_loop == TOOL_AGENT and turns.enable is None)):
        yield f"Episodes need something that answers a turn. Set {KEY}.tools, tool_config_path or environment."
    if turns.enable is False and rollout.agent.default_agent_loop == TOOL_AGENT:
        yield f"{KEY}.enable=false contradicts agent.default_agent_loop={TOOL_AGENT}. Remove one of them."


def schedule_conflicts(config: Config) -> Iterator[str]:
    modes, roles, data = config.trainer.v1, config.actor_rollout_ref, config.data
    partial, mode = roles.rollout.partial_tokens, f"{_MODE}={modes.trainer_mode}"
    correction = config.algorithm.rollout_correction
    if config.is_async and roles.hybrid_engine:
        yield f"{mode} needs an engine with devices of its own. Set actor_rollout_ref.hybrid_engine=false."
    if (config.is_async or config.carries_groups) and not (correction.corrects or correction.bypass_mode):
        yield (
            f"{_PARTIAL if modes.trainer_mode == 'sync' else mode} trains on responses of older weights, and must "
            "correct for that. Set rollout_correction=token_is, or another choice than none."
        )
    if modes.batches_ahead and partial:
        yield f"{mode} with num_warmup_batches interrupts responses as needed. Remove {_PARTIAL}."
    if modes.batches_ahead and config.is_deterministic:
        yield f"{mode} with num_warmup_batches depends on timing. Remove full_determinism, or use {_PARTIAL} instead."
    if data.rows_per_draw != data.train_batch_size and not (
        config.carries_groups or config.algorithm.filter_groups.enable
    ):
        yield (
            f"data.gen_batch_size={data.gen_batch_size} needs algorithm.filter_groups.enable=true or {_PARTIAL}. "
            "Without them, a step draws the prompts that it trains on, so remove it."
        )
    updates = math.ceil(data.train_batch_size / roles.actor.ppo_mini_batch_size)
    if config.is_async and modes.separate_async.parameter_sync_step not in (None, updates):
        yield (
            "The engine gets new weights once a step, so trainer.v1.separate_async.parameter_sync_step must be "
            f"{updates}: data.train_batch_size divided by ppo_mini_batch_size. Change it, or one of those."
        )
    yield from _threshold_conflicts(config)


def _threshold_conflicts(config: Config) -> Iterator[str]:
    modes, partial = config.trainer.v1, config.actor_rollout_ref.rollout.partial_tokens
    if not (threshold := modes.sampler.max_off_policy_threshold):
        return
    least = 1 + (modes.batches_ahead or config.is_async)
    if threshold < least:
        yield f"Here a group spans {least} steps. Set {_SAMPLER}.max_off_policy_threshold to at least that."
    longest = least - 1 + math.ceil(config.data.max_response_length / partial) if partial else 0
    if least <= threshold < longest and modes.sampler.max_off_policy_strategy == "drop":
        yield (
            f"At {partial} tokens a step, the longest responses span {longest} steps, and would always be dropped. "
            f"Raise {_SAMPLER}.max_off_policy_threshold, or set max_off_policy_strategy=wait."
        )
