"""The models, workloads, data and training command that the benchmarks share."""

import json
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

from workers.models.tiny import Shape

MODEL = Shape(
    hidden=256,
    layers=6,
    heads=4,
    kv_heads=2,
    vision_width=128,
    vision_blocks=6,
    vocabulary=8192,
    max_image_tokens=256,
    initial_scale=0.02,
)
# These are Qwen3-VL-2B's sizes.
GPU_MODEL = replace(
    MODEL,
    hidden=2048,
    layers=28,
    heads=16,
    kv_heads=8,
    vision_width=1024,
    vision_blocks=24,
    vision_head_dim=64,
    deepstack_blocks=(5, 11, 17),
    vocabulary=151936,
)
PROMPTS_PER_STEP = 2
QUESTION = "What is the value of x in the figure?"
KL_COEFFICIENT = 0.01
PHASES = ("update_weights", "gen", "reward", "old_log_prob", "ref", "update_actor", "step")


@dataclass(frozen=True)
class Workload:
    """The shape of a benchmark's job: square images of `image_side` pixels, and `n` responses for each prompt."""

    image_side: int
    n: int
    response_length: int
    frozen_tower: bool
    on_gpu: bool = False


WORKLOADS = {
    "image-heavy": Workload(image_side=512, n=8, response_length=64, frozen_tower=True),
    "long-answer": Workload(image_side=384, n=5, response_length=256, frozen_tower=False),
}
REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REAL_WORKLOADS = {"real-model": Workload(image_side=512, n=8, response_length=32, frozen_tower=True)}


def write_real_checkpoint(folder: Path) -> None:
    """Downloads `REAL_MODEL`, and saves it with a processor that makes one tile of an image."""
    transformers.AutoModelForImageTextToText.from_pretrained(REAL_MODEL).save_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(REAL_MODEL)
    images = processor.image_processor
    images.do_image_splitting, images.size = False, type(images.size)(**images.max_image_size)
    processor.save_pretrained(folder)


def write_data(file: Path, workload: Workload, steps: int) -> None:
    """Writes enough rows for `steps` steps. Every image is new noise, so no step finds its features in a cache."""
    from recipe.writing import write_problems  # It needs PyArrow, which the GPU benchmark does without.

    noise = np.random.default_rng(0)
    shape = (workload.image_side, workload.image_side, 3)
    images = (Image.fromarray(noise.integers(0, 256, shape, dtype=np.uint8)) for _ in range(steps * PROMPTS_PER_STEP))
    write_problems(file, "noise", QUESTION, ((image, "x") for image in images))


def lookonce_command(model: Path, data: Path, out: Path, workload: Workload, steps: int) -> list[str]:
    """Returns the command that trains LookOnce on the workload, with responses of a fixed length."""
    settings = {
        "device": "gpu" if workload.on_gpu else "cpu",
        "rollout": "native",
        "trainer.executor": "inline" if workload.on_gpu else "ray",
        "trainer.export_dtype": "bf16",
        "data.train_files": data,
        "data.train_batch_size": PROMPTS_PER_STEP,
        "data.max_response_length": workload.response_length,
        "actor_rollout_ref.model.path": model,
        "actor_rollout_ref.model.freeze": "[vision]" if workload.frozen_tower else "[]",
        "actor_rollout_ref.model.enable_gradient_checkpointing": False,
        "actor_rollout_ref.actor.use_kl_loss": True,
        "actor_rollout_ref.actor.kl_loss_coef": KL_COEFFICIENT,
        "actor_rollout_ref.rollout.n": workload.n,
        "actor_rollout_ref.rollout.ignore_eos": True,
        "reward.custom_reward_function.path": "pkg://recipe.smoke.reward",
        "trainer.total_training_steps": steps,
        "trainer.default_local_dir": out,
    }
    return [sys.executable, "-m", "trainer.main_ppo", *(f"{key}={value}" for key, value in settings.items())]


def metrics_of(command: list[str], out: Path) -> list[dict[str, float]]:
    """Runs a job whose folder is `out`, and returns each step's metrics."""
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return list(map(json.loads, (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()))
