"""Holds the engine's log-probs against the trainer's: a gap stops the first step, and warns in later ones."""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from conf.errors import RunFailure
from conf.schema import Config
from trainer.experience import Experience
from trainer.roles.worker_groups import Roles
from trainer.step.sampling_params import training_sampling
from workers.batch import Group

log = logging.getLogger(__name__)

# Of the mean gap per token, at temperature 1.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
STEADY_TOKENS = 64  # A mean over fewer is noisier, and is allowed more.
PROBE_PROMPTS, PROBE_TOKENS = 8, 32
GROWTH = 3

_CAUSES = """The usual causes:
  - a tensor that did not reach the engine, or arrived in another layout;
  - positions or image features that this version of the engine computes in another way;
  - an entry of engine_kwargs that changes the numbers, such as quantisation;
  - a faulty kernel: try actor_rollout_ref.rollout.enforce_eager=true, or another attention backend.
If the gap is expected, raise actor_rollout_ref.rollout.agreement_tolerance."""


class Agreement:
    """Only plain temperature sampling from the present weights can be compared. Then a step's own numbers serve."""

    def __init__(self, config: Config, roles: Roles) -> None:
        self.config = config
        self.roles = roles
        rollout = config.actor_rollout_ref.rollout
        by_precision = TOLERANCES[roles.actor.spec.device.compute_dtype] / min(rollout.temperature, 1)
        self.tolerance = rollout.agreement_tolerance or by_precision
        self.is_comparable = training_sampling(config, 0, 0).is_plain and not config.is_async
        self.alarm: float | None = None  # The gap that warns, once the first check has passed.

    def probe_if_needed(self, groups: list[Group], step: int) -> None:
        """Otherwise a few of the first step's prompts are answered once more, plainly."""
        if self.is_comparable or self.alarm is not None:
            return
        prompts = sorted((group.prompt for group in groups), key=lambda prompt: -len(prompt.images))[:PROBE_PROMPTS]
        sampling = replace(training_sampling(self.config, step, 0), n=1, top_k=-1, top_p=1.0, repetition_penalty=1.0)
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, PROBE_TOKENS))
        batch = Experience.of(self.roles.generate(prompts, sampling))
        batch.observe(range(len(prompts)), self.roles.actor.infer(batch.groups).outputs)
        self._check(batch, step)

    def watch(self, batch: Experience, step: int) -> None:
        """After the step's passes, and before anything of it is saved."""
        if not self.is_comparable:
            return
        if self.config.algorithm.rollout_correction.bypass_mode:  # Later mini-batches met updated weights.
            batch = batch.select(batch.mini_batches(self.config.actor_rollout_ref.actor.ppo_mini_batch_size)[0])
        if self.alarm is None:
            self._check(batch, step)
        elif (gap := _gaps(batch).sum().item() / batch.mask.sum().item()) > self.alarm:
            log.warning("At step %d the engine's log-probs are %.2g from the trainer's. %s", step, gap, _CAUSES)
            self.alarm = GROWTH * gap

    def _check(self, batch: Experience, step: int) -> None:
        gaps, tokens = (own.view(len(batch.groups), -1).sum(dim=1) for own in (_gaps(batch), batch.mask))
        excess = [self._excess(*of_row) for of_row in zip(gaps.tolist(), tokens.tolist(), strict=True)]
        worst, total = excess.index(max(excess)), (gaps.sum().item(), tokens.sum().item())
        if max(excess[worst], self._excess(*total)) > 1:
            prompt = batch.groups[worst].prompt
            raise RunFailure(
                f"At step {step} the engine and the trainer disagree. Their log-probs differ by "
                f"{gaps[worst] / tokens[worst]:.2g} a token on row {prompt.row} ({len(prompt)} tokens, "
                f"{len(prompt.images)} images) and by {total[0] / total[1]:.2g} on all rows; the tolerance is "
                f"{self.tolerance:.2g}. {_CAUSES}"
            )
        self.alarm = max(GROWTH * total[0] / total[1], self.tolerance / 2)

    def _excess(self, gap_sum: float, tokens: float) -> float:
        """Above 1, the gap is too large."""
        return gap_sum / tokens / (self.tolerance * math.sqrt(max(STEADY_TOKENS / tokens, 1)))


def _gaps(batch: Experience) -> Tensor:
    """[responses, longest], zero where there is no token."""
    gaps = (batch.trainer_log_probs - batch.rollout_log_probs).abs().nan_to_num(math.inf, math.inf)
    return gaps.where(batch.mask, 0)
