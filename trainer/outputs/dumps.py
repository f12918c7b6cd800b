"""`DIR/<step>.jsonl`: one line per response."""

import json
from pathlib import Path

from trainer.experience import Rollout
from trainer.job import Job


def dump_rollouts(folder: str | None, step: int, rollouts: list[Rollout], job: Job, first_group: int = 0) -> None:
    """A step's later batches, whose `first_group` is above 0, are appended."""
    if not folder:
        return
    with_log_probs = job.config.actor_rollout_ref.rollout.calculate_log_probs
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, f"{step}.jsonl").open("a" if first_group else "w", encoding="utf-8") as file:
        for number, rollout in enumerate(rollouts, first_group):
            prompt_ids = rollout.group.prompt.token_ids.tolist()
            prompt_text = job.encoder.decode(prompt_ids)
            for response, text, reward in zip(rollout.group.responses, rollout.texts, rollout.rewards, strict=True):
                line = {
                    "step": step,
                    "row": rollout.row.number,
                    "group": number,
                    "input": prompt_text,
                    "output": text,
                    "gts": rollout.row.answer,
                    "score": reward.score,
                    "prompt_ids": prompt_ids,
                    "response_ids": response.token_ids,
                    "rollout_log_probs": response.log_probs if with_log_probs else None,
                }
                # Escaped to ASCII: models emit characters such as U+2028 that many readers take for a line's end.
                file.write(json.dumps(line, default=str) + "\n")
