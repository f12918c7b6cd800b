"""Runs ms-swift's GRPO on the benchmark's job. Its pinned dependencies need an environment of their own."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from recipe.smoke.reward import compute_score
from scripts.benchmarks.timer import StepTimer


def write_rows(data: str, out: Path) -> Path:
    """Converts the benchmark's Parquet file to ms-swift's JSON Lines, with the images as files."""
    lines = []
    for row in pq.read_table(data).to_pylist():
        image = out / row["images"][0]["path"]
        image.write_bytes(row["images"][0]["bytes"])
        lines.append(json.dumps({"messages": row["prompt"], "images": [str(image)]}) + "\n")
    (out / "rows.jsonl").write_text("".join(lines), encoding="utf-8")
    return out / "rows.jsonl"


def main(settings: dict[str, Any]) -> None:
    out = Path(settings["out"])
    out.mkdir()
    os.environ.update(USE_HF="1", MODELSCOPE_CACHE=str(out), HF_DATASETS_CACHE=str(out))  # These are read on import.
    from swift.callbacks import callbacks_map
    from swift.pipelines import rlhf_main
    from swift.rewards import ORM, orms
    from swift.template.templates.qwen import Qwen3VLTemplate

    class Reward(ORM):
        def __call__(self, completions: list[str], **_: Any) -> list[float]:
            return [compute_score(completion, "x")["score"] for completion in completions]

    def timer(_: Any, trainer: Any) -> StepTimer:
        callback = StepTimer(out / "metrics.jsonl")
        callback.watch(trainer, "_generate_completions", "_compute_rewards_per_func")
        return callback

    orms["benchmark"], callbacks_map["benchmark"] = Reward, timer
    # ms-swift has no option for a minimum length, but the model's generation config can forbid the stop tokens.
    model = out / "model"
    model.mkdir()
    for file in Path(settings["model"]).iterdir():
        if file.name != "generation_config.json":
            (model / file.name).symlink_to(file)
    config = json.loads((model / "config.json").read_text(encoding="utf-8"))
    special = list(range(config["text_config"]["bos_token_id"], config["video_token_id"] + 1))
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": special}), encoding="utf-8")
    # ms-swift's template hard-codes the published model's token ids.
    Qwen3VLTemplate.image_token_id, Qwen3VLTemplate.video_token_id = config["image_token_id"], config["video_token_id"]
    arguments = {
        "rlhf_type": "grpo",
        "model": model,
        "model_type": "qwen3_vl",
        "template": "qwen3_vl",
        "check_model": False,
        "dataset": write_rows(settings["data"], out),
        "output_dir": out,
        "use_cpu": True,
        "torch_dtype": "float32",
        "bf16": False,
        "fp16": False,
        "attn_impl": "sdpa",
        "tuner_type": "full",
        "freeze_vit": settings["frozen_tower"],
        "freeze_aligner": False,
        "gradient_checkpointing": False,
        "vit_gradient_checkpointing": False,
        "use_vllm": False,
        "reward_funcs": "benchmark",
        "callbacks": "benchmark",
        "beta": settings["kl_coefficient"],
        "temperature": 1.0,
        "top_k": -1,
        "top_p": 1.0,
        "num_generations": settings["n"],
        "per_device_train_batch_size": settings["prompts"] * settings["n"],
        "gradient_accumulation_steps": 1,
        "max_completion_length": settings["response_length"],
        "max_steps": settings["steps"],
        "dataloader_num_workers": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    rlhf_main([word for name, value in arguments.items() for word in (f"--{name}", str(value))])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
