"""Loads a job's environment or tools before the run, and derives the settings that depend on them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from conf.episode_schema import TOOL_AGENT
from conf.schema import Config
from trainer.data.agents import Agents
from trainer.data.dataset import Dataset
from workers.environments.messages import EnvironmentInfo
from workers.environments.sandbox import Sandbox
from workers.reward.builtin import ENVIRONMENT_REWARD


def describe_environment(config: Config) -> EnvironmentInfo | None:
    """Returns None if responses are single replies. The user's code is loaded in a process of its own."""
    turns = config.actor_rollout_ref.rollout.multi_turn
    if not turns.is_on:
        return None
    with contextlib.closing(Sandbox(turns)) as sandbox:
        return sandbox.info


def agents_of(config: Config, environment: EnvironmentInfo | None) -> Agents | None:
    default = config.actor_rollout_ref.rollout.agent.default_agent_loop or TOOL_AGENT
    return Agents(default, environment.tool_schemas) if environment else None


def reward_settings(config: Config, is_text_only: bool, environment: EnvironmentInfo | None) -> dict[str, Any]:
    """Returns the rewards' keys with `auto` resolved, and with the environment's reward if its framework adds that."""
    reward, functions = config.reward, config.reward.functions_for(is_text_only)
    if not (environment and environment.adds_to_score) or ENVIRONMENT_REWARD in functions:
        return {"reward.functions": functions}
    if not (custom := reward.custom_reward_function).path:
        functions = [] if reward.has_default_functions else functions
        weights = reward.weights and [*reward.weights, 1.0]
        return {"reward.functions": [*functions, ENVIRONMENT_REWARD], "reward.weights": weights}
    return {
        "reward.functions": [f"{custom.path}:{custom.name}", ENVIRONMENT_REWARD],
        "reward.kwargs": reward.kwargs | {custom.name: custom.reward_kwargs | reward.kwargs.get(custom.name, {})},
        "reward.custom_reward_function.path": None,
    }


def episode_problems(environment: EnvironmentInfo | None, datasets: Sequence[Dataset]) -> Iterator[str]:
    """Yields a message if the rows do not suit the environment."""
    if not environment:
        return
    if environment.has_reset and any(rows.has_videos for rows in datasets):
        yield "This environment's reset writes the prompt, which can hold no video. Remove the rows with videos."
    if any(map(len, datasets)) and not any(rows.has_episodes for rows in datasets):
        yield "Every row's agent is single_turn_agent, so none is an episode. Set agent_name to tool_agent."
