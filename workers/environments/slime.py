"""Runs slime's environment modules, whose `build_env(sample, args)` gives an object with `reset` and `step`."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from conf.episode_schema import MultiTurnConfig
from workers.environments.answers import InvalidAnswer, read_done, read_info, read_observation, read_tuple
from workers.environments.messages import EpisodeRow, ModelTurn, StepResult
from workers.environments.protocol import Adapter, Episode, close_if_able, finished
from workers.environments.rows import dict_cell, row_images
from workers.reward.compat import Sample
from workers.reward.conventions import Parameters
from workers.reward.results import shown


class BaseInteractionEnv:
    """Stands in for the base class in slime's examples."""

    def close(self) -> None:
        pass

    def format_observation(self, observation: Any) -> dict[str, Any]:
        """Makes a user message of an observation's images and text."""
        if not isinstance(observation, Mapping | None):
            raise InvalidAnswer(f"It returned the observation {shown(observation)}. Return a dict with `obs_str`.")
        observation = observation or {}
        media = observation.get("multi_modal_data") or {}
        images = [{"type": "image", "image": image} for listed in media.values() for image in listed or ()]
        return {"role": "user", "content": [*images, {"type": "text", "text": observation.get("obs_str", "")}]}


class SlimeAdapter(Adapter):
    def __init__(self, build_env: Any, format_observation: Any, config: MultiTurnConfig) -> None:
        """Older modules have a `format_observation` function, in place of the environment's method."""
        self.build_env, self.format_observation = build_env, format_observation
        self.args = {"max_turns": config.max_turns, **config.environment_kwargs}

    def start(self, row: EpisodeRow, state: Any) -> Episode:
        context = row.context
        sample = Sample(
            prompt=context.prompt,
            response="",
            label=context.answer,
            metadata={**context.extra_info, **dict_cell(context.columns.get("metadata"), "metadata")},
            tokens=list(context.prompt_ids),
            response_length=0,
            status=Sample.Status.PENDING,
            multimodal_inputs={"images": row_images(row)} if context.images else None,
        )
        return _SlimeEpisode(self, sample, row)


class _SlimeEpisode(Episode):
    def __init__(self, adapter: SlimeAdapter, sample: Sample, row: EpisodeRow) -> None:
        self.sample, self.row, self.max_turns = sample, row, adapter.args["max_turns"]
        self.unchanged = read_info(sample.metadata, "metadata")
        arguments = {"sample": sample, "args": SimpleNamespace(**copy.deepcopy(adapter.args))}
        by_name = Parameters(adapter.build_env).accepted(arguments) == arguments
        self.environment = finished(
            adapter.build_env(**arguments) if by_name else adapter.build_env(*arguments.values())
        )
        default = getattr(self.environment, "format_observation", BaseInteractionEnv().format_observation)
        self.format_observation = adapter.format_observation or default
        self.was_reset = False

    def step(self, turn: ModelTurn) -> StepResult:
        if not self.was_reset:
            self.was_reset = True
            finished(self.environment.reset())
        observation, done, _ = read_tuple(finished(self.environment.step(turn.text)), "step()", "obs", "done", "info")
        # In slime, an environment speaks to the rewards through the sample that they share.
        metadata = read_info(self.sample.metadata, "metadata").items()
        changed = {name: value for name, value in metadata if (name, value) not in self.unchanged.items()}
        self.unchanged = {name: value for name, value in self.unchanged.items() if name not in changed}
        if read_done(done) or turn.is_last or (self.max_turns and turn.number >= self.max_turns):
            return StepResult(info=changed)
        messages = read_observation(finished(self.format_observation(observation)), self.row)
        return StepResult(messages, done=False, info=changed)

    def close(self) -> None:
        close_if_able(self.environment)
