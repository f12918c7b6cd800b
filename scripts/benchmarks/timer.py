"""Times a peer that is built on Transformers' Trainer, under LookOnce's metric names."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers


def now() -> float:
    """Returns the time in seconds, once the GPU has finished its queued work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class StepTimer(transformers.TrainerCallback):
    """A Trainer callback that appends each step's seconds by phase to a JSON Lines file."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.record: dict[str, float] = defaultdict(float)

    def watch(self, trainer: Any, generating: str, rewarding: str) -> None:
        """Wraps the trainer's methods in timers. The names of those that generate and reward differ by peer."""
        methods = {"gen": generating, "reward": rewarding}
        methods |= {"ref": "_get_per_token_logps_and_entropies", "before_update": "_prepare_inputs"}
        for phase, method in methods.items():
            setattr(trainer, method, self._timed(phase, getattr(trainer, method)))

    def _timed(self, phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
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
