"""Judges a job's layout, and proposes others where it does not work."""

import copy
import logging

from conf.schema import Config
from trainer.data.dataset import PromptStats
from trainer.layout.placement import pool_shapes
from trainer.layout.specs import model_specs
from trainer.plan.activations import Lengths
from trainer.plan.hardware import Capacity
from trainer.plan.memory import Memory
from trainer.plan.models import model_sizes
from trainer.plan.results import CheckResult, CheckResults, CheckStatus
from trainer.plan.rules import rules
from trainer.plan.search import nearest
from workers.models.loading.meta_model import MetaModel

log = logging.getLogger(__name__)


class LayoutCheck:
    def __init__(
        self,
        config: Config,
        models: dict[str, MetaModel],
        longest_prompt: int | None = None,
        image_tokens: float | None = None,
        device_bytes: int | None = None,
    ) -> None:
        """The number of ranks must be known by now. Without lengths, all prompts are taken to reach their limit."""
        self.config = config
        self.models = model_sizes(models)
        self.capacity = Capacity.of(config, device_bytes)
        prompt, cap = longest_prompt or config.data.max_prompt_length, config.actor_rollout_ref.rollout.max_model_len
        self.image_tokens = prompt if image_tokens is None else image_tokens
        response = config.data.max_response_length
        if cap and prompt + response > cap:  # Several long responses to one prompt weigh more than a long prompt.
            response = min(response, cap - 1)
            prompt = min(prompt, max(cap - response, cap // 2))
        self.lengths = Lengths(prompt, response)

    def rules(self) -> list[CheckResult]:
        return rules(self.config, model_specs(self.config), pool_shapes(self.config), self.models)

    def memory(self) -> Memory:
        specs, pools = model_specs(self.config), pool_shapes(self.config)
        return Memory(self.config, specs, pools, self.models, self.lengths, self.capacity, self.image_tokens)

    def judge(self) -> list[CheckResult]:
        return [*self.rules(), *self.memory().checks()]

    def report_to(self, checks: CheckResults) -> None:
        found = self.judge()
        if refused := [finding.text for finding in found if finding.verdict == CheckStatus.REFUSES]:
            checks.problems += refused
            checks.fixes = self._nearest(CheckStatus.TIGHT, count=3, at_worst=CheckStatus.OVERFLOWS)
        elif warned := [finding.text for finding in found if finding.verdict > CheckStatus.HOLDS]:
            fixes = self._nearest(CheckStatus.HOLDS, count=2, at_worst=CheckStatus.HOLDS)
            advice = ["For more room, add one line to the command:", *(f"  {fix}" for fix in fixes)]
            warned[-1] = "\n".join([warned[-1], *(advice if fixes else ["Shorten the prompts or the responses."])])
            for text in warned:
                log.warning("%s", text)

    def _nearest(self, wanted: CheckStatus, count: int, at_worst: CheckStatus) -> list[str]:
        """Searches for layouts that work, on a copy of the config, since the search changes it in place."""
        scratch = copy.copy(self)
        scratch.config = copy.deepcopy(self.config)
        return nearest(scratch.config, scratch.judge, wanted, count, at_worst)


def check_layout(config: Config, models: dict[str, MetaModel], prompts: PromptStats) -> None:
    """For a job that learns its number of ranks only from the cluster that it joins."""
    checks = CheckResults(strict=True)
    LayoutCheck(config, models, *prompts).report_to(checks)
    checks.refuse_if_any()


def engine_share(config: Config, models: dict[str, MetaModel], prompts: PromptStats, device_bytes: int | None) -> float:
    """The `gpu_memory_utilization` that the engine gets. The checks may have had to guess the devices' size."""
    layout = LayoutCheck(config, models, *prompts, device_bytes)
    memory = layout.memory()
    if any(finding.verdict == CheckStatus.REFUSES for finding in memory.checks()):
        layout.report_to(checks := CheckResults(strict=True))
        checks.refuse_if_any()
    if memory.lowered_share:
        log.warning("%s", memory.lowered_share)
    return memory.engine_share
