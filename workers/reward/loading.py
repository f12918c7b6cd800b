"""Imports the rewards' code, and tells from each signature which framework it was written for."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conf.errors import ConfigError
from conf.reward_model_schema import REWARD_MODEL
from conf.reward_schema import RewardConfig
from workers.reward import compat
from workers.reward.builtin import BUILT_IN, load_built_in
from workers.reward.conventions import Convention, find_convention
from workers.reward.registry import RewardSpec, resolve_rewards, unknown_reward
from workers.user_code import load_function, load_module


@dataclass(frozen=True)
class LoadedReward:
    """A reward's function or class, not yet constructed, and the way to call it."""

    spec: RewardSpec
    code: Callable[..., Any]
    convention: type[Convention]
    is_built_in: bool


def load_rewards(config: RewardConfig) -> list[LoadedReward]:
    """Imports the plugins and every reward that runs in a reward worker, and checks their signatures."""
    compat.install()
    for plugin in config.plugins:
        load_module(plugin, "reward.plugins")
    specs = [spec for listed in resolve_rewards(config) for spec in (listed.unless, listed) if spec]
    return [_load(spec, config) for spec in specs if spec.path or spec.name != REWARD_MODEL]


def _load(spec: RewardSpec, config: RewardConfig) -> LoadedReward:
    is_built_in = False
    if spec.path:
        code = load_function(spec.path, spec.name, spec.key)
    elif config.plugins and spec.name in compat.orms:
        code = compat.orms[spec.name]
    elif spec.name in BUILT_IN:
        code, is_built_in = load_built_in(spec.name), True
    else:
        raise unknown_reward(spec.name, list(dict.fromkeys([*compat.orms, *BUILT_IN])))
    convention = find_convention(code, spec.kwargs)
    if not inspect.isclass(code):
        try:
            convention.check_signature(code, spec.kwargs)
        except TypeError as error:
            raise ConfigError(
                f"{spec.label} cannot be called as a reward: {error}. It must take the keywords data_source, "
                "solution_str, ground_truth and extra_info; or (args, sample); or (completions, **columns); "
                "or (reward_inputs). docs/rewards.md lists every form."
            ) from None
    return LoadedReward(spec, code, convention, is_built_in)
