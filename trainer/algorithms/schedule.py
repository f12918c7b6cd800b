"""The learning-rate schedule. The rate changes once a step, however many updates the step has."""

import math

from conf.actor_schema import OptimConfig


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """Returns the learning rate of a step, counted from 1. A warm-up starts at 0, as in verl and Transformers."""
    done = step - 1
    warmup = config.lr_warmup_steps if config.lr_warmup_steps > 0 else int(config.lr_warmup_steps_ratio * total_steps)
    if done < warmup:
        return config.lr * done / warmup
    if config.lr_scheduler_type == "constant":
        return config.lr
    progress = (done - warmup) / (total_steps - warmup)
    height = 1 - progress if config.lr_scheduler_type == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * height)
