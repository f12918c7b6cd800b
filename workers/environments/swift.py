"""Runs ms-swift's multi-turn schedulers and gym environments."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from conf.episode_schema import KEY, MultiTurnConfig
from conf.errors import ConfigError, suggest
from workers.environments.answers import InvalidAnswer, read_done, read_info, read_reward, read_tuple
from workers.environments.messages import EnvironmentInfo, EpisodeRow, Message, ModelTurn, StepResult
from workers.environments.protocol import Adapter, Episode, close_if_able, finished
from workers.environments.rows import dict_cell
from workers.environments.swift_chat import SwiftChat, copy_containers, edited_history
from workers.environments.swift_classes import MultiTurnScheduler, envs
from workers.reward.conventions import Parameters
from workers.reward.results import shown


class SchedulerAdapter(Adapter):
    def __init__(self, code: Any, config: MultiTurnConfig) -> None:
        if not (isinstance(code, type) and issubclass(code, MultiTurnScheduler)) or hasattr(code, "run"):
            raise ConfigError(
                f"The scheduler {config.environment} cannot run here. It must subclass MultiTurnScheduler and leave "
                "run() alone: LookOnce generates, and calls step(), check_finished() and the two hooks."
            )
        self.code, self.kwargs = code, {"max_turns": config.max_turns, **config.environment_kwargs}
        self.info = EnvironmentInfo(has_reset=code.on_trajectory_start is not MultiTurnScheduler.on_trajectory_start)

    def prepare(self) -> None:
        parameters = Parameters(self.code)
        offered = parameters.accepted({"infer_engine": MultiTurnScheduler.infer_engine, "max_turns": None})
        kwargs = {name: value for name, value in self.kwargs.items() if name != "max_turns" or name in offered}
        self.scheduler = self.code(**offered | kwargs)

    def start(self, row: EpisodeRow, state: Any) -> Episode:
        return _SchedulerEpisode(self.scheduler, row)


class _SchedulerEpisode(Episode):
    def __init__(self, scheduler: Any, row: EpisodeRow) -> None:
        self.scheduler, self.chat = scheduler, SwiftChat(row)
        self.rollout_infos: dict[str, Any] = {}

    def reset(self) -> tuple[Message, ...]:
        finished(self.scheduler.on_trajectory_start([self.chat.request]))
        return self.chat.prompt()

    def step(self, turn: ModelTurn) -> StepResult:
        self.chat.add_turn(turn.text)
        choice = SimpleNamespace(
            index=0,
            message=SimpleNamespace(role="assistant", content=turn.text, tool_calls=None),
            finish_reason="length" if turn.was_cut else "stop",
            token_ids=list(turn.token_ids),
            logprobs=None,
        )
        arguments = self.chat.request, choice, turn.number
        ended = self._read(finished(self.scheduler.on_turn_end(*arguments)) or {}, "on_turn_end()", turn)
        is_finished = bool(ended.get("done", finished(self.scheduler.check_finished(*arguments))))
        done = is_finished or turn.is_last or turn.number >= (self.scheduler.max_turns or float("inf"))
        if done:
            self.chat.check_history()
        else:
            self._read(finished(self.scheduler.step(*arguments)), "step()", turn)
        if choice.token_ids != turn.token_ids:
            raise edited_history("It changed the turn's token ids")
        info = {"rollout_infos": {**self.rollout_infos, "num_turns": turn.number}}
        return StepResult(() if done else self.chat.observation(), done=done, info=info)

    def _read(self, returned: Any, method: str, turn: ModelTurn) -> Mapping[str, Any]:
        if not isinstance(returned, Mapping):
            raise InvalidAnswer(f'{method} returned {shown(returned)}. Return a dict, as {{"infer_request": ...}}.')
        ids, mask = returned.get("response_token_ids"), returned.get("response_loss_mask")
        if (ids is not None and list(ids) != turn.token_ids) or (mask is not None and not all(mask)):
            raise edited_history("It returned token ids or a loss mask of its own")
        self.chat.request = returned.get("infer_request", self.chat.request)
        infos = returned.get("rollout_infos")
        if isinstance(infos, Mapping) and "images" in infos:  # In ms-swift these replace the sample's images.
            self.chat.request.images = list(infos["images"] or ())
            infos = {name: value for name, value in infos.items() if name != "images"}
        self.rollout_infos |= read_info(infos, "rollout_infos")
        return returned


class GymAdapter(Adapter):
    info = EnvironmentInfo(has_reset=True, adds_to_score=True)

    def __init__(self, code: Any, config: MultiTurnConfig) -> None:
        """`code` is the class for rows without `env_config.name`, or None if every row must have one."""
        if code is None and not envs:
            raise ConfigError(f"No gym environment is registered. Name the file that does so in {KEY}.plugins.")
        self.code, self.defaults = code, config.environment_kwargs

    def start(self, row: EpisodeRow, state: Any) -> Episode:
        columns = row.context.all_columns
        if dict_cell(columns.get("ctx_config"), "ctx_config").get("name") not in (None, "dummyContextManager"):
            raise edited_history("The row's ctx_config names a context manager")
        # A table gives each row the keys of all rows, with nulls.
        given = dict_cell(columns.get("env_config"), "env_config").items()
        env_config = copy.deepcopy(self.defaults) | {key: value for key, value in given if value is not None}
        name = env_config.get("name")
        code = envs.get(name) if name else self.code
        if code is None:
            hint = suggest(str(name), envs) or f" The names are: {', '.join(envs) or 'none'}."
            raise InvalidAnswer(f"The row's env_config.name is {name!r}, which no plugin registers.{hint}")
        return _GymEpisode(code(env_config), row)


class _GymEpisode(Episode):
    def __init__(self, environment: Any, row: EpisodeRow) -> None:
        self.environment, self.chat = environment, SwiftChat(row)
        self.rewards: list[float] = []
        self.infos: list[dict[str, Any]] = []

    def reset(self) -> tuple[Message, ...]:
        returned = finished(self.environment.reset(self.chat.request))
        observation, info, system = read_tuple(returned, "reset()", "observation", "info", "system_message")
        self.infos.append(read_info(info, "info"))
        opening = [{"role": "system", "content": system}] if system else []
        self.chat.request.messages = [*opening, {"role": "user", "content": observation}]
        return self.chat.prompt()

    def step(self, turn: ModelTurn) -> StepResult:
        self.chat.add_turn(turn.text)
        returned = finished(self.environment.step(copy_containers(self.chat.request.messages)))
        observation, reward, done, info = read_tuple(returned, "step()", "observation", "reward", "done", "info")
        reward = read_reward(reward)
        self.rewards.append(reward or 0.0)
        self.infos.append(read_info(info, "info"))
        rollout_infos = {
            "num_turns": turn.number,
            "total_reward": sum(self.rewards),
            "step_rewards": list(self.rewards),
            "trajectory_info": list(self.infos),
            "gym_done": read_done(done),
        }
        if done or turn.is_last:
            return StepResult(reward=reward, info={"rollout_infos": rollout_infos})
        self.chat.request.messages.append({"role": "user", "content": observation})
        return StepResult(self.chat.observation(), reward, done=False, info={"rollout_infos": rollout_infos})

    def close(self) -> None:
        close_if_able(self.environment)
