"""Saves and loads what has been generated for later steps, in the form that the job's schedule calls for."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trainer.roles.rollout_group import RolloutWorkerGroup
from trainer.step import carried_groups
from trainer.step.pending_rollout import load_responses, save_responses
from trainer.step.prompts import PromptPrefetcher
from trainer.step.rollout_buffer import RolloutBuffer
from workers.rollout.engine import SamplingParams

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BufferStore:
    """Moves a rollout buffer into and out of a checkpoint: its carried groups, or an asynchronous run's next batch."""

    buffer: RolloutBuffer
    prompts: PromptPrefetcher
    engine: RolloutWorkerGroup
    sampling: SamplingParams
    with_experts: bool  # Under routing replay R3, the engine reports the experts that it chose.

    def save(self, folder: Path, has_begun: bool) -> None:
        """`has_begun` says that the next step has had its first round of generation."""
        if self.buffer.schedule.carries_groups:
            carried_groups.save_buffer(folder, self.buffer, self.with_experts, has_begun)
        elif has_begun:
            save_responses(folder, self.buffer.groups, self.with_experts)

    def load(self, folder: Path, draw: Callable[[], int]) -> tuple[bool, int]:
        """Fills the buffer. Returns `has_begun`, and the number of bad rows that were skipped.

        `draw` adds the next step's groups to the buffer, and returns that number.
        """
        buffer, prompts, schedule = self.buffer, self.prompts, self.buffer.schedule
        has_carried = (folder / carried_groups.FILE).exists()
        if has_carried and schedule.carries_groups:
            arguments = prompts.loader, prompts.rows, self.engine, self.sampling, self.with_experts
            return carried_groups.load_buffer(folder, buffer, *arguments) and schedule.is_async, 0
        if has_carried:
            log.warning("This run carries no groups from step to step, so the checkpoint's are not trained on.")
        elif schedule.is_async and not schedule.carries_groups:
            drawn_before, skipped = prompts.sampler.batches_drawn, draw()
            if load_responses(folder, buffer.groups, self.with_experts):
                return True, skipped
            buffer.clear()
            prompts.rewind(drawn_before)
        return False, 0
