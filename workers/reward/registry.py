"""Lists the rewards that the `reward` config keys name. It imports none of them, so the driver may call it."""

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conf.errors import ConfigError, suggest
from conf.reward_model_schema import REWARD_MODEL
from conf.reward_schema import RewardConfig
from conf.setting import MODULE_PREFIX, split_import_path
from workers.reward.builtin import BUILT_IN
from workers.reward.messages import RowContext
from workers.user_code import check_file_exists

_ACCURACY_NAME = re.compile(r"(^|_)acc(uracy)?(_|$)", re.IGNORECASE)


@dataclass(frozen=True)
class RewardSpec:
    """One configured reward: where its code is, its weight, the rows it applies to and its keyword arguments."""

    label: str  # The reward's name in metrics, in `reward.routes` and in `reward.kwargs`.
    name: str  # The function or class in `path`. Without a path, a built-in name or one that a plugin registers.
    path: str | None = None  # A file or `pkg://module`.
    key: str = "reward.functions"  # The config key that names the reward, for error messages.
    weight: float = 1.0
    route: dict[str, list[str]] = field(default_factory=dict)  # The accepted values of each column.
    kwargs: dict[str, Any] = field(default_factory=dict)
    unless: "RewardSpec | None" = None  # A cheap reward. Where it finds a response right, this one gives 1 unasked.

    @property
    def is_accuracy(self) -> bool:
        """Whether the score says if a response is right: the reward's name says so, or it is a yes-or-no judge."""
        is_judge = (self.path, self.name) == (None, "judge")
        return bool(_ACCURACY_NAME.search(self.name)) or (is_judge and "scale" not in self.kwargs)

    def applies_to(self, problem: RowContext) -> bool:
        """Returns whether the row has an accepted value in every column of this reward's route."""
        return all(str(problem.all_columns.get(column)) in values for column, values in self.route.items())


def resolve_rewards(config: RewardConfig) -> list[RewardSpec]:
    """Returns one spec for each reward, after the checks that need none of its code to run."""
    for plugin in config.plugins:
        _check_file(plugin, "reward.plugins")
    custom = config.custom_reward_function
    located: list[tuple[str | None, str]]
    if custom.path:
        key, located = "reward.custom_reward_function.path or .name", [(custom.path, custom.name)]
    else:
        functions = config.functions_for(is_text_only=False)  # For a text-only model, the checks have replaced `auto`.
        key, located = "reward.functions", [_locate(entry, config) for entry in functions]
    _check_labels([name for _, name in located], config)
    specs = []
    for (path, name), weight in zip(located, config.weights or [1.0] * len(located), strict=True):
        if path:
            _check_file(path, key)
        route = {column: _as_texts(values) for column, values in config.routes.get(name, {}).items()}
        kwargs = {**(custom.reward_kwargs if custom.path else {}), **config.kwargs.get(name, {})}
        unless = _unless(kwargs.pop("unless", None), config) if (path, name) == (None, "judge") else None
        specs.append(RewardSpec(name, name, path, key, weight, route, kwargs, unless))
    return specs


def unknown_reward(name: str, known: list[str]) -> ConfigError:
    """Returns the error for a reward's name that is none of `known`."""
    return ConfigError(
        f"There is no reward {name}.{suggest(name, known)} In reward.functions, write file.py:function, "
        f"a name from a file in reward.plugins, or one of {', '.join(known)}."
    )


def _locate(entry: str, config: RewardConfig) -> tuple[str | None, str]:
    """Returns the path, if any, and the name in one entry of `reward.functions`."""
    if located := split_import_path(entry):
        return located
    # The names that plugins register are known only once they are imported.
    if entry not in (*BUILT_IN, REWARD_MODEL) and not config.plugins:
        raise unknown_reward(entry, list(BUILT_IN))
    return None, entry


def _unless(entry: Any, config: RewardConfig) -> RewardSpec | None:
    if not entry:
        return None
    path, name = _locate(str(entry), config)
    return RewardSpec(f"{name} (the judge's unless)", name, path, key="reward.kwargs.judge.unless")


def _check_labels(labels: list[str], config: RewardConfig) -> None:
    if len(set(labels)) < len(labels):
        raise ConfigError(f"Two of the rewards {', '.join(labels)} share a name, and so their metrics. Rename one.")
    for key, named in (("reward.routes", config.routes), ("reward.kwargs", config.kwargs)):
        for label, value in named.items():
            if label not in labels:
                raise ConfigError(
                    f"{key}.{label} names no reward.{suggest(label, labels)} There are: {', '.join(labels)}."
                )
            if not isinstance(value, dict):
                raise ConfigError(f"{key}.{label} is not a mapping. Write {key}.{label}.NAME=VALUE.")


def _check_file(path: str, key: str) -> None:
    """Refuses a reward file that is missing or is not valid Python."""
    if path.startswith(MODULE_PREFIX):
        return
    check_file_exists(path, key)
    try:
        ast.parse(Path(path).read_bytes(), path)
    except (SyntaxError, ValueError, OSError) as error:
        raise ConfigError(f"Cannot import {path}: {type(error).__name__}: {error}. Fix it, or change {key}.") from None


def _as_texts(values: Any) -> list[str]:
    return list(map(str, values if isinstance(values, list) else [values]))
