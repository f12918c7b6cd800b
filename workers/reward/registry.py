"""Resolves the `reward` config keys to the functions and classes that they name. Nothing is constructed or called."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conf.errors import ConfigError, suggest
from conf.reward_schema import RewardConfig
from conf.setting import split_import_path
from workers.reward import compat
from workers.reward.builtin import BUILT_IN
from workers.reward.messages import RowContext
from workers.user_code import load_function, load_import_path, load_module

VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class RewardSpec:
    """One configured reward: its function or class, its weight, the rows it applies to and its keyword arguments."""

    label: str  # The reward's name in metrics, in `reward.routes` and in `reward.kwargs`.
    code: Callable[..., Any]
    weight: float
    route: dict[str, list[str]]  # The accepted values of each column. An empty route accepts every row.
    kwargs: dict[str, Any]

    @property
    def convention(self) -> str:
        """The calling convention that the reward's signature implies: verl, slime, slime_group or swift."""
        if inspect.isclass(self.code):
            return "swift"
        first, second, *_ = [*inspect.signature(self.code).parameters, None, None]
        if first == "args" and second and second.startswith("sample"):
            return "slime_group" if second == "samples" else "slime"
        return "swift" if first == "completions" else "verl"

    def applies_to(self, problem: RowContext) -> bool:
        """Returns whether the row has an accepted value in every column of this reward's route."""
        columns = {**problem.extra_info, **problem.columns, "data_source": problem.data_source}
        return all(str(columns.get(column)) in values for column, values in self.route.items())


def resolve_rewards(config: RewardConfig) -> list[RewardSpec]:
    """Imports the plugins and the rewards that the config names, checks them, and returns one spec for each reward."""
    compat.install()
    for plugin in config.plugins:
        load_module(plugin, "reward.plugins")
    custom = config.custom_reward_function
    if custom.path:
        found = [(custom.name, load_function(custom.path, custom.name, "reward.custom_reward_function.path or .name"))]
    else:
        found = list(map(_find, config.functions))
    labels = [label for label, _ in found]
    if len(set(labels)) < len(labels):
        raise ConfigError(f"Two of the rewards {', '.join(labels)} share a name, and so their metrics. Rename one.")
    for key, named in (("reward.routes", config.routes), ("reward.kwargs", config.kwargs)):
        for label, value in named.items():
            if label not in labels:
                raise ConfigError(
                    f"{key}.{label} names no reward.{suggest(label, labels)} There are: {', '.join(labels)}."
                )
            if not isinstance(value, dict):
                raise ConfigError(f"{key}.{label}={value} is not a mapping. Write {key}.{label}.NAME=VALUE.")
    specs = [
        RewardSpec(
            label,
            code,
            weight,
            route={column: _as_texts(values) for column, values in config.routes.get(label, {}).items()},
            kwargs={**(custom.reward_kwargs if custom.path else {}), **config.kwargs.get(label, {})},
        )
        for (label, code), weight in zip(found, config.weights or [1.0] * len(found), strict=True)
    ]
    for spec in specs:
        _check_signature(spec)
    return specs


def _find(name: str) -> tuple[str, Callable[..., Any]]:
    """Returns the label and the code of one entry of `reward.functions`."""
    if name in compat.orms:
        return name, compat.orms[name]
    if name in BUILT_IN:
        return name, load_import_path(f"workers.reward.builtin.{BUILT_IN[name]}", "reward.functions")
    if located := split_import_path(name):
        return located[1], load_import_path(name, "reward.functions")
    known = [*compat.orms, *BUILT_IN]
    raise ConfigError(
        f"There is no reward {name}.{suggest(name, known)} In reward.functions, write file.py:function, "
        f"a name from a file in reward.plugins, or one of {', '.join(known)}."
    )


def _as_texts(values: Any) -> list[str]:
    return list(map(str, values if isinstance(values, list) else [values]))


def _check_signature(spec: RewardSpec) -> None:
    if spec.convention != "verl":
        return
    try:
        inspect.signature(spec.code).bind(**dict.fromkeys(VERL_KEYWORDS), **spec.kwargs)
    except TypeError as error:
        raise ConfigError(
            f"{spec.label} cannot be called as a reward: {error}. It must take the keywords "
            f"{', '.join([*VERL_KEYWORDS, *spec.kwargs])}; or (args, sample); or (completions, **columns)."
        ) from None
