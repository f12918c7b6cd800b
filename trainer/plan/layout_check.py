"""Judges a job's layout, and proposes others where it does not work."""

import logging

from conf.schema import Config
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


class LayoutCheck:
    def __init__(self, config: Config, models: dict[str, ModelOutline], longest_prompt: int | None) -> None:
        """The number of ranks must be known by now."""
        self.config = config
        self.models = model_sizes(models)
        self.capacity = Capacity.of(config)
        prompt, cap = longest_prompt or config.data.max_prompt_length, config.actor_rollout_ref.rollout.max_model_len
        response = config.data.max_response_length
        if cap and prompt + response > cap:  # Several long responses to one prompt weigh more than a long prompt.
            response = min(response, cap - 1)
            prompt = min(prompt, max(cap - response, cap // 2))
        self.lengths = Lengths(prompt, response)

    def rules(self) -> list[Finding]:
        return rules(self.config, model_specs(self.config), pool_shapes(self.config), self.models)

    def memory(self) -> Memory:
        specs, pools = model_specs(self.config), pool_shapes(self.config)
        return Memory(self.config, specs, pools, self.models, self.lengths, self.capacity)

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
            log.warning("%s", "\n".join(warned + (advice if fixes else ["Shorten the prompts or the responses."])))


def check_layout(config: Config, models: dict[str, ModelOutline], longest_prompt: int) -> None:
    """For a job that learns its number of ranks only from the cluster that it joins."""
    findings = Findings(strict=True)
    LayoutCheck(config, models, longest_prompt).report_to(findings)
    findings.refuse_if_any()
