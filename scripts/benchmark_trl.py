"""The benchmark's peer: TRL's GRPOTrainer on the same job, writing timings under LookOnce's metric names."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from recipe.smoke.reward import compute_score


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class StepTimer(transformers.TrainerCallback):
    def __init__(self, file: Path) -> None:
        self.file = file
        self.record: dict[str, float] = defaultdict(float)

    def timed(self, phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            start = now()
            result = method(*arguments, **keywords)
            # The update's own forward goes through the same method as the reference pass.
            if phase != "ref" or not torch.is_grad_enabled():
                self.record[f"timing_s/{phase}"] += now() - start
            return result

        return wrapper

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.record.clear()
        self.started = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        record = self.record
        record["timing_s/step"] = now() - self.started
        record["timing_s/update_actor"] = record["timing_s/step"] - record.pop("timing_s/before_update")
        if torch.cuda.is_initialized():
            record["actor/perf/max_memory_allocated_gb"] = torch.cuda.max_memory_allocated() / 2**30

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "completions/mean_length" in logs:
            with self.file.open("a") as file:
                print(json.dumps({**self.record, "response_length/mean": logs["completions/mean_length"]}), file=file)


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [compute_score(completion[0]["content"], "x")["score"] for completion in completions]


def main(settings: dict[str, Any]) -> None:
    rows = datasets.Dataset.from_parquet(settings["data"]).select_columns(["prompt", "images"])
    # TRL puts the image before the text by itself.
    question = rows[0]["prompt"][0]["content"].removeprefix("<image>")
    rows = rows.map(lambda _: {"prompt": [{"role": "user", "content": question}]})
    rows = rows.cast_column("images", datasets.List(datasets.Image()))

    model = transformers.AutoModelForImageTextToText.from_pretrained(settings["model"], dtype=torch.float32)
    if settings["frozen_tower"]:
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
        generation_kwargs={"min_new_tokens": settings["response_length"]},
        max_steps=settings["steps"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    timer = StepTimer(Path(settings["out"], "metrics.jsonl"))
    trainer = trl.GRPOTrainer(model=model, reward_funcs=reward, args=config, train_dataset=rows, callbacks=[timer])
    for phase, method in (
        ("gen", "_generate"),
        ("reward", "_calculate_rewards"),
        ("ref", "_get_per_token_logps_and_entropies"),
        ("before_update", "_prepare_inputs"),
    ):
        setattr(trainer, method, timer.timed(phase, getattr(trainer, method)))
    trainer.train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
