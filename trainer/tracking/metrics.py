"""One step's metrics, under verl's names."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor

from conf.schema import DataConfig
from trainer.experience import Experience, Rollout


class StepMetrics:
    def __init__(self, step: int) -> None:
        self._sums: dict[str, float] = {"training/global_step": step}
        self._samples: dict[str, list[float]] = defaultdict(list)

    def add(self, name: str, value: float) -> None:
        """Values added under one name are averaged, as over a step's mini-batches."""
        self._samples[name].append(value)

    def count(self, name: str, amount: float) -> None:
        self._sums[name] = self._sums.get(name, 0) + amount

    @contextlib.contextmanager
    def timer(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.count(f"timing_s/{phase}", time.perf_counter() - start)

    def describe(self, batch: Experience, rollouts: list[Rollout], data: DataConfig) -> None:
        assert batch.advantages is not None and batch.old_log_probs is not None
        rewards = [reward for rollout in rollouts for reward in rollout.rewards]
        scores = torch.tensor([reward.score for reward in rewards], dtype=torch.float64)
        self._spread("critic/score", scores)
        self._spread("critic/rewards", scores)
        self._spread("critic/advantages", batch.advantages[batch.mask])
        for reward in rewards:
            for name, value in reward.details.items():
                self.add(f"rewards/{name}/mean", value)

        lengths = torch.tensor(
            [(len(group.prompt), len(response)) for group in batch.groups for response in group.responses]
        )
        for name, column, limit in (
            ("prompt_length", lengths[:, 0], data.max_prompt_length),
            ("response_length", lengths[:, 1], data.max_response_length),
        ):
            self._spread(name, column)
            self.add(f"{name}/clip_ratio", (column == limit).double().mean().item())
        self.count("perf/total_num_tokens", int(lengths.sum()))

        gap = (batch.old_log_probs.exp() - batch.rollout_log_probs.exp())[batch.mask].abs()
        self.add("training/rollout_probs_diff_mean", gap.mean().item())
        self.add("training/rollout_probs_diff_max", gap.max().item())

    def as_record(self) -> dict[str, float]:
        record = {**self._sums, **{name: fmean(values) for name, values in self._samples.items()}}
        if "timing_s/step" in record:
            record["perf/time_per_step"] = record["timing_s/step"]
        return record

    def _spread(self, name: str, values: Tensor) -> None:
        values = values.double()
        for statistic, value in (("mean", values.mean()), ("max", values.max()), ("min", values.min())):
            self.add(f"{name}/{statistic}", value.item())
