"""Runs TRL's GRPOTrainer on the benchmark's job."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from recipe.smoke.reward import compute_score
from scripts.benchmarks.timer import StepTimer


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [compute_score(completion[0]["content"], "x")["score"] for completion in completions]


def main(settings: dict[str, Any]) -> None:
    rows = datasets.Dataset.from_parquet(settings["data"]).select_columns(["prompt", "images"])
    # TRL puts the image before the text by itself.
    question = rows[0]["prompt"][0]["content"].removeprefix("<image>")
    rows = rows.map(lambda _: {"prompt": [{"role": "user", "content": question}]})
    rows = rows.cast_column("images", datasets.List(datasets.Image()))

    model = transformers.AutoModelForImageTextToText.from_pretrained(settings["model"], dtype=torch.float32)
    if settings["frozen_tower"] and hasattr(model.model, "vision_model"):  # SmolVLM's aligner is outside its tower.
        model.model.vision_model.requires_grad_(False)
    elif settings["frozen_tower"]:
        for name, weight in model.model.visual.named_parameters():
            weight.requires_grad_("merger" in name)
    config = trl.GRPOConfig(
        output_dir=settings["out"],
        use_cpu=not settings["on_gpu"],
        bf16=settings["on_gpu"],
        gradient_checkpointing=False,
        beta=settings["kl_coefficient"],
        num_generations=settings["n"],
        per_device_train_batch_size=settings["prompts"] * settings["n"],
        max_completion_length=settings["response_length"],
        pad_to_multiple_of=None,
        generation_kwargs=None if settings.get("uneven") else {"min_new_tokens": settings["response_length"]},
        max_steps=settings["steps"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    timer = StepTimer(Path(settings["out"], "metrics.jsonl"))
    trainer = trl.GRPOTrainer(model=model, reward_funcs=reward, args=config, train_dataset=rows, callbacks=[timer])
    timer.watch(trainer, "_generate", "_calculate_rewards")
    trainer.train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
