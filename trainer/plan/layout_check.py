"""Checks a job's parallel layout, and proposes other layouts if it does not work."""

import copy
import functools
import logging
from dataclasses import replace

from conf.distillation_schema import TEACHER
from conf.frozen import with_values
from conf.reward_model_schema import REWARD_MODEL
from conf.schema import Config
from trainer.data.dataset import PromptStats
from trainer.layout.placement import pool_shapes
from trainer.layout.reward_model import RewardModel, reward_model_spec
from trainer.layout.specs import model_specs, plans_memory
from trainer.layout.teachers import teacher_spec
from trainer.plan.activations import Lengths
from trainer.plan.choices import Choices, choose
from trainer.plan.episode_memory import tail_image_tokens
from trainer.plan.hardware import Capacity
from trainer.plan.memory import Memory
from trainer.plan.models import ModelSize, model_sizes
from trainer.plan.results import CheckLog, CheckResult, CheckStatus
from trainer.plan.reward_model import served_footprint, server_rules, text_footprint
from trainer.plan.rules import rules
from trainer.plan.search import nearest
from workers.models.loading.meta_model import MetaModel
from workers.specs.model import ModelSpec

log = logging.getLogger(__name__)


class LayoutCheck:
    """Checks a layout against the parallelism rules and against the estimate of memory."""

    def __init__(
        self,
        config: Config,
        models: dict[str, MetaModel],
        longest_prompt: int | None = None,
        image_tokens: float | None = None,
        device_bytes: int | None = None,
        reward_model: RewardModel | None = None,
    ) -> None:
        """Takes a config whose number of ranks is already known.

        Without `longest_prompt`, prompts are assumed to reach their limit.
        """
        self.config = config
        self.models, self.reward_model = model_sizes(models), reward_model
        if reward_model and reward_model.grouped:
            self.models[REWARD_MODEL] = ModelSize(reward_model.grouped, is_reference=True)
        self.capacity = Capacity.from_config(config, device_bytes)
        limit = config.data.longest_conversation if config.reads_replies else config.data.max_prompt_length
        prompt, cap = longest_prompt or limit, config.actor_rollout_ref.rollout.max_model_len
        self.image_tokens = prompt if image_tokens is None else image_tokens
        response = config.data.max_response_length
        if cap and prompt + response > cap:  # Long responses take more memory than their one shared prompt.
            response = min(response, cap - 1)
            prompt = min(prompt, max(cap - response, cap // 2))
        tail_images = tail_image_tokens(config, self.models["actor"].family, response)
        self.lengths = Lengths(prompt, response, tail_images=tail_images)

    @functools.cached_property
    def choices(self) -> Choices:
        """The values that the plan gives to the keys that are left to it."""
        return choose(self.config, self.models, self._estimate)

    def specs(self) -> dict[str, ModelSpec]:
        """Returns the spec of each role whose model is sharded."""
        return self._specs(self.config)

    def rules(self) -> list[CheckResult]:
        """Returns the result of each rule that the parallel sizes must satisfy."""
        results = rules(self.config, self.specs(), pool_shapes(self.config), self.models)
        if self.reward_model and self.config.reward.serves_model:
            results += server_rules(self.config, self.reward_model, self.lengths, self.capacity.device)
        return results

    def memory(self) -> Memory:
        """Returns the memory estimate for the layout, with the plan's choices."""
        return self._estimate(with_values(self.config, self.choices))

    def run_checks(self) -> list[CheckResult]:
        """Returns the results of all rule checks and memory checks."""
        return [*self.rules(), *self.memory().checks()]

    def report_to(self, checks: CheckLog) -> None:
        """Adds failed checks to `checks` as problems, or logs warnings if memory is short.

        Either way it proposes the nearest layouts that work.
        """
        results = self.run_checks()
        if refused := [result.text for result in results if result.status == CheckStatus.REFUSES]:
            checks.problems += refused
            checks.fixes = self._nearest(CheckStatus.TIGHT, count=3, at_worst=CheckStatus.OVERFLOWS)
        elif warned := [result.text for result in results if result.status > CheckStatus.HOLDS]:
            fixes = self._nearest(CheckStatus.HOLDS, count=2, at_worst=CheckStatus.HOLDS)
            advice = ["For more room, add one line to the command:", *(f"  {fix}" for fix in fixes)]
            warned[-1] = "\n".join([warned[-1], *(advice if fixes else ["Shorten the prompts or the responses."])])
            for text in warned:
                log.warning("%s", text)

    def _specs(self, config: Config) -> dict[str, ModelSpec]:
        grouped = {REWARD_MODEL: reward_model_spec(config)} if REWARD_MODEL in self.models else {}
        teacher = {TEACHER: teacher_spec(config)} if TEACHER in self.models else {}
        return model_specs(config) | grouped | teacher

    def _estimate(self, config: Config, may_end_early: bool = False) -> Memory:
        lengths, model, footprint = replace(self.lengths, may_end_early=may_end_early), self.reward_model, None
        if model and config.reward.serves_model:
            footprint = served_footprint(config, model, lengths, self.capacity.device)
        elif model and not model.grouped:
            footprint = text_footprint(config, model, lengths)
        specs, pools = self._specs(config), pool_shapes(config)
        return Memory(config, specs, pools, self.models, lengths, self.capacity, self.image_tokens, footprint)

    def _nearest(self, wanted: CheckStatus, count: int, at_worst: CheckStatus) -> list[str]:
        """Searches for layouts that work, on a copy of the config, since the search changes it in place."""
        scratch = copy.copy(self)
        scratch.config = copy.deepcopy(self.config)

        def run_checks() -> list[CheckResult]:  # The choices are left out, since they never make a check fail.
            return [*scratch.rules(), *scratch._estimate(scratch.config).checks()]

        return nearest(scratch.config, run_checks, wanted, count, at_worst)


def check_layout(
    config: Config, models: dict[str, MetaModel], prompts: PromptStats, reward_model: RewardModel | None
) -> None:
    """Raises `ConfigError` if the layout does not work.

    It serves a job that learns its number of ranks only from the cluster that it joins.
    """
    checks = CheckLog(strict=True)
    LayoutCheck(config, models, *prompts, reward_model=reward_model).report_to(checks)
    checks.raise_if_failed()


def choose_settings(
    config: Config,
    models: dict[str, MetaModel],
    prompts: PromptStats,
    device_bytes: int | None,
    reward_model: RewardModel | None,
) -> Choices:
    """Returns the plan's choices for devices of the measured size."""
    return LayoutCheck(config, models, *prompts, device_bytes, reward_model).choices if plans_memory(config) else {}


def engine_memory_fraction(
    config: Config,
    models: dict[str, MetaModel],
    prompts: PromptStats,
    device_bytes: int | None,
    reward_model: RewardModel | None,
) -> float:
    """Returns the `gpu_memory_utilization` that the engine gets.

    It checks memory again with the measured `device_bytes`, since the preflight checks may have had to guess the device
    size.
    """
    layout = LayoutCheck(config, models, *prompts, device_bytes, reward_model)
    memory = layout.memory()
    if any(result.status == CheckStatus.REFUSES for result in memory.checks()):
        layout.report_to(checks := CheckLog(strict=True))
        checks.raise_if_failed()
    if memory.lowered_fraction_message:
        log.warning("%s", memory.lowered_fraction_message)
    return memory.engine_memory_fraction
