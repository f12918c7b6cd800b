"""Checks the train-inference mismatch. A large one ends the run in its first step, and warns in later steps."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from conf.errors import RunFailure
from conf.schema import Config
from trainer.experience import Rollout, groups_of
from trainer.layout.specs import model_specs
from trainer.roles.worker_groups import Roles
from trainer.step.inference import set_old_log_probs
from trainer.step.sampling_params import training_sampling
from workers.rollout.engine import SamplingParams

log = logging.getLogger(__name__)

# The largest mean absolute difference of log-probs that each compute dtype may show, at temperature 1.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
STEADY_TOKENS = 64  # A mean over fewer tokens is noisier, and gets a larger tolerance.
PROBE_PROMPTS, PROBE_TOKENS = 8, 32
GROWTH = 3  # A later step warns if its difference is this many times the last one reported.

_CAUSES = """The usual causes:
  - a tensor that did not reach the engine, or arrived in another layout;
  - positions or image features that this version of the engine computes in another way;
  - an entry of engine_kwargs that changes the numbers, such as quantisation;
  - a faulty kernel: try actor_rollout_ref.rollout.enforce_eager=true, or another attention backend.
If the gap is expected, raise actor_rollout_ref.rollout.agreement_tolerance."""


@dataclass
class LogProbCheck:
    """Compares the engine's log-probs with the trainer's.

    A step's own rollouts can be compared only if they come from the current weights, without top-k, top-p, min-p or a
    repetition penalty. Otherwise the first step generates a few short responses of that kind as a probe.
    """

    sampling: SamplingParams
    tolerance: float
    needs_probe: bool
    groups_compared: int | None  # How many leading groups get their old log-probs before any update. None: all.
    engine: dict[str, Any]  # The settings under which a passed check holds. With others, a resumed run checks anew.
    warning_threshold: float | None = None  # It is set once the first check has passed.
    has_probed: bool = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        rollout, actor = config.actor_rollout_ref.rollout, config.actor_rollout_ref.actor
        sampling, dtype = training_sampling(config), model_specs(config)["actor"].device.compute_dtype
        is_bypass = config.algorithm.rollout_correction.bypass_mode
        return cls(
            sampling,
            tolerance=rollout.agreement_tolerance or TOLERANCES[dtype] / min(rollout.temperature, 1),
            # A shuffled first update does not take the leading groups.
            needs_probe=config.is_async
            or config.carries_groups
            or not sampling.is_plain
            or (is_bypass and actor.shuffle),
            groups_compared=actor.ppo_mini_batch_size if is_bypass else None,
            engine={"name": rollout.name, "dtype": str(dtype), "tolerance": rollout.agreement_tolerance},
        )

    def state_dict(self) -> dict[str, Any]:
        return {"engine": self.engine, "warning_threshold": self.warning_threshold}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the level above which a gap warns. A run that has passed its first check is not ended by another."""
        if state.get("engine") == self.engine and state["warning_threshold"] is not None:
            self.warning_threshold = state["warning_threshold"]

    def before_first_update(self, roles: Roles, rollouts: Sequence[Rollout], step: int) -> None:
        """Runs the probe, if it is needed and has not run yet, on the prompts that have the most images."""
        if not self.needs_probe or self.has_probed:
            return
        chosen = sorted(rollouts, key=lambda rollout: -len(rollout.prompt.images))[:PROBE_PROMPTS]
        sampling = replace(self.sampling, step=step, n=1, top_k=-1, top_p=1.0, min_p=0.0, repetition_penalty=1.0)
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, PROBE_TOKENS))
        groups = roles.rollout.generate([rollout.prompt for rollout in chosen], sampling)
        probes = list(map(Rollout.from_group, [rollout.row for rollout in chosen], groups))
        set_old_log_probs(probes, roles.actor.infer(groups_of(probes)).outputs)
        self._check(probes, step)
        self.has_probed = True

    def after_update(self, rollouts: Sequence[Rollout], step: int) -> None:
        """Compares the step's own rollouts, if they allow it. It runs before the step's weights can be saved."""
        rollouts = [rollout for rollout in rollouts[: self.groups_compared] if rollout.samples]
        if rollouts and not self.needs_probe:
            self._check(rollouts, step)

    def _check(self, rollouts: Sequence[Rollout], step: int) -> None:
        if self.warning_threshold is None:
            self._first_check(rollouts, step)
        elif (mean := sum(map(_difference, rollouts)) / sum(map(_tokens, rollouts))) > self.warning_threshold:
            log.warning("At step %d the engine's log-probs are %.2g from the trainer's. %s", step, mean, _CAUSES)
            self.warning_threshold = GROWTH * mean

    def _first_check(self, rollouts: Sequence[Rollout], step: int) -> None:
        """Ends the run if the mean difference is above the tolerance, on any one group or on all together."""
        differences, tokens = list(map(_difference, rollouts)), list(map(_tokens, rollouts))
        excess = list(map(self._excess, differences, tokens))
        worst, mean = excess.index(max(excess)), sum(differences) / sum(tokens)
        if max(excess[worst], self._excess(sum(differences), sum(tokens))) > 1:
            prompt = rollouts[worst].prompt
            raise RunFailure(
                f"At step {step} the engine and the trainer disagree. Their log-probs differ by "
                f"{differences[worst] / tokens[worst]:.2g} a token on row {prompt.row} ({len(prompt)} tokens, "
                f"{len(prompt.images)} images) and by {mean:.2g} on all rows; the tolerance is "
                f"{self.tolerance:.2g}. {_CAUSES}"
            )
        self.warning_threshold = max(GROWTH * mean, self.tolerance / 2)

    def _excess(self, difference: float, tokens: int) -> float:
        """Returns the mean difference divided by the tolerance, which is wider for few tokens."""
        return difference / tokens / (self.tolerance * math.sqrt(max(STEADY_TOKENS / tokens, 1)))


def _difference(rollout: Rollout) -> float:
    """Sums the absolute differences of the log-probs over a group's tokens. A NaN counts as infinite."""
    total = sum(
        float(np.abs(sample.old_log_probs - sample.response.log_probs)[sample.response.loss_mask].sum())
        for sample in rollout.samples
    )
    return math.inf if math.isnan(total) else total


def _tokens(rollout: Rollout) -> int:
    return sum(sample.response.sampled_tokens for sample in rollout.samples)
