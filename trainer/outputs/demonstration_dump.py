"""Writes the tokens that a supervised step trains on, in the form of a rollout dump."""

import json
from collections.abc import Sequence
from pathlib import Path

from trainer.data.prompts import PromptEncoder
from trainer.episodes.demonstrations import Demonstration


def write_demonstrations(
    folder: str | None, step: int, groups: Sequence[Sequence[Demonstration]], encoder: PromptEncoder
) -> None:
    """Writes a line for each row into `folder/<step>.jsonl`, if there is a folder."""
    if not folder:
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, f"{step}.jsonl").open("w", encoding="utf-8") as file:
        for number, group in enumerate(groups):
            for item in group:
                prompt_ids, response_ids = item.token_ids.tolist(), item.response.token_ids.tolist()
                line = {"step": step, "row": item.row, "group": number}
                texts = {"input": encoder.decode(prompt_ids), "output": encoder.decode(response_ids)}
                mask = item.response.loss_mask.astype(int).tolist()
                tokens = {"prompt_ids": prompt_ids, "response_ids": response_ids, "response_mask": mask}
                print(json.dumps(line | texts | tokens), file=file)
