"""The model and the shapes that the CPU benchmarks share."""

from dataclasses import dataclass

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
PROMPTS_PER_STEP = 2
QUESTION = "What is the value of x in the figure?"


@dataclass(frozen=True)
class Workload:
    image_side: int
    n: int
    response_length: int
    frozen_tower: bool
    on_gpu: bool = False


WORKLOADS = {
    "image-heavy": Workload(image_side=512, n=8, response_length=64, frozen_tower=True),
    "long-answer": Workload(image_side=384, n=5, response_length=256, frozen_tower=False),
}
