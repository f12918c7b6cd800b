"""Writes rollout dumps: `DIR/<step>.jsonl`, with one line for each response."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.data.prompts import PromptEncoder
from trainer.experience import Rollout
from trainer.outputs.turns import dumped_turn


@dataclass(frozen=True)
class RolloutDump:
    """Writes scored rollouts to `folder`, or does nothing if there is none."""

    folder: str | None
    encoder: PromptEncoder
    with_log_probs: bool

    def write(self, step: int, rollouts: Sequence[Rollout], first_group: int = 0) -> None:
        """Starts the step's file, or appends to it if `first_group`, the number of the first group, is above 0."""
        if not self.folder:
            return
        Path(self.folder).mkdir(parents=True, exist_ok=True)
        with Path(self.folder, f"{step}.jsonl").open("a" if first_group else "w", encoding="utf-8") as file:
            for number, rollout in enumerate(rollouts, first_group):
                prompt_ids = rollout.prompt.token_ids.tolist()
                prompt_text = self.encoder.decode(prompt_ids)
                for sample in rollout.samples:
                    line = {
                        "step": step,
                        "row": rollout.row.number,
                        "group": number,
                        "input": prompt_text,
                        "output": sample.text,
                        "gts": rollout.row.answer,
                        "score": sample.reward.reported_score,
                        "prompt_ids": prompt_ids,
                        "response_ids": sample.response.token_ids.tolist(),
                        "response_mask": sample.response.loss_mask.astype(int).tolist(),
                        "rollout_log_probs": sample.response.log_probs.tolist() if self.with_log_probs else None,
                        "rewards": sample.reward.parts,
                        "reward_details": sample.reward.details,
                        "reasoning": sample.reward.reasoning,
                    }
                    if turns := sample.response.turns:
                        line |= {"num_turns": sample.response.num_turns, "turns": list(map(dumped_turn, turns))}
                    # It is escaped to ASCII: models emit characters such as U+2028 that readers take for a line's end.
                    file.write(json.dumps(line, default=str) + "\n")
