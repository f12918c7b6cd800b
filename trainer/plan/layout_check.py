"""Judges a job's layout, and proposes others where it does not work."""

import logging
from typing import NamedTuple, Self

from conf.schema import Config
from trainer.data.dataset import Dataset
from trainer.layout import model_specs
from trainer.placement import pool_shapes
from trainer.plan.activations import Lengths
from trainer.plan.findings import Finding, Findings, Verdict
from trainer.plan.hardware import Capacity
from trainer.plan.memory import Memory
from trainer.plan.models import model_sizes
from trainer.plan.rules import rules
from trainer.plan.search import nearest
from workers.models.outline import ModelOutline

log = logging.getLogger(__name__)


class Prompts(NamedTuple):
    """Lengths in tokens."""

    longest: int
    picture_tokens: float  # The mean in a set that has pictures, which bounds their tokens; else 0.

    @classmethod
    def of(cls, *sets: Dataset) -> Self:
        means = (rows.prompt_lengths.mean() if rows.has_pictures and len(rows) else 0 for rows in sets)
        return cls(max(rows.longest_prompt for rows in sets), float(max(means)))


class LayoutCheck:
    def __init__(
        self,
        config: Config,
        models: dict[str, ModelOutline],
        longest_prompt: int | None = None,
        picture_tokens: float | None = None,
        device_bytes: int | None = None,
    ) -> None:
        """The number of ranks must be known by now. Without lengths, all prompts are taken to reach their limit."""
        self.config = config
        self.models = model_sizes(models)
        self.capacity = Capacity.of(config, device_bytes)
        prompt, cap = longest_prompt or config.data.max_prompt_length, config.actor_rollout_ref.rollout.max_model_len
        self.picture_tokens = prompt if picture_tokens is None else picture_tokens
        response = config.data.max_response_length
        if cap and prompt + response > cap:  # Several long responses to one prompt weigh more than a long prompt.
            response = min(response, cap - 1)
            prompt = min(prompt, max(cap - response, cap // 2))
        self.lengths = Lengths(prompt, response)

    def rules(self) -> list[Finding]:
        return rules(self.config, model_specs(self.config), pool_shapes(self.config), self.models)

    def memory(self) -> Memory:
        specs, pools = model_specs(self.config), pool_shapes(self.config)
        return Memory(self.config, specs, pools, self.models, self.lengths, self.capacity, self.picture_tokens)

    def judge(self) -> list[Finding]:
        return [*self.rules(), *self.memory().findings()]

    def report_to(self, findings: Findings) -> None:
        found = self.judge()
        if refused := [finding.text for finding in found if finding.verdict == Verdict.REFUSES]:
            findings.problems += refused
            findings.fixes = nearest(self.config, self.judge, Verdict.TIGHT, count=3, at_worst=Verdict.OVERFLOWS)
        elif warned := [finding.text for finding in found if finding.verdict > Verdict.HOLDS]:
            fixes = nearest(self.config, self.judge, Verdict.HOLDS, count=2, at_worst=Verdict.HOLDS)
            advice = ["For more room, add one line to the command:", *(f"  {fix}" for fix in fixes)]
            warned[-1] = "\n".join([warned[-1], *(advice if fixes else ["Shorten the prompts or the responses."])])
            for text in warned:
                log.warning("%s", text)


def check_layout(config: Config, models: dict[str, ModelOutline], prompts: Prompts) -> None:
    """For a job that learns its number of ranks only from the cluster that it joins."""
    findings = Findings(strict=True)
    LayoutCheck(config, models, *prompts).report_to(findings)
    findings.refuse_if_any()


def engine_share(config: Config, models: dict[str, ModelOutline], prompts: Prompts, device_bytes: int | None) -> float:
    """The `gpu_memory_utilization` that the engine gets. The checks may have had to guess the devices' size."""
    layout = LayoutCheck(config, models, *prompts, device_bytes)
    memory = layout.memory()
    if any(finding.verdict == Verdict.REFUSES for finding in memory.findings()):
        layout.report_to(findings := Findings(strict=True))
        findings.refuse_if_any()
    if memory.lowered_share:
        log.warning("%s", memory.lowered_share)
    return memory.engine_share
