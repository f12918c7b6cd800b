"""One step's metrics, under verl's names."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from conf.schema import Config
from trainer.algorithms.diagnostics import diagnose, probability_gaps
from trainer.experience import Experience, Rollout, scores_of
from trainer.rewards.aggregate import summarise
from workers.batch import Group
from workers.models.packing import packed_length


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

    def add_all(self, prefix: str, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.add(f"{prefix}/{name}", value)

    def count_saved(self, saving: str, groups: Iterable[Group]) -> None:
        tokens = sum(map(packed_length, groups))
        self.count(f"perf/saved_tokens/{saving}", tokens)
        self.count("perf/saved_tokens", tokens)

    def describe(self, batch: Experience, rollouts: list[Rollout], token_rewards: Tensor, config: Config) -> None:
        data = config.data
        self._spread("critic/score", scores_of(rollouts))
        self._spread("critic/rewards", token_rewards.sum(dim=1))
        self._spread("critic/advantages", batch.advantages[batch.kept])
        self._spread("critic/returns", batch.returns[batch.kept])
        self.add("actor/entropy", batch.entropy[batch.mask].mean().item())
        self.add_all("rewards", summarise([reward for rollout in rollouts for reward in rollout.rewards]))
        if batch.values is not None and batch.kept.sum() > 1:
            values, returns = batch.values[batch.kept], batch.returns[batch.kept]
            self._spread("critic/values", values)
            self.add("critic/vf_explained_var", (1 - (returns - values).var() / (returns.var() + 1e-5)).item())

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

        if config.actor_rollout_ref.rollout.calculate_log_probs:
            tensors = (batch.trainer_log_probs, batch.rollout_log_probs, batch.mask)
            self.add_all("rollout_corr", diagnose(*tensors, config.algorithm.rollout_correction))
            self.add_all("training", probability_gaps(*tensors))

    def as_record(self) -> dict[str, float]:
        record = {**self._sums, **{name: sum(values) / len(values) for name, values in self._samples.items()}}
        if "timing_s/step" in record:
            record.setdefault("perf/saved_tokens", 0)
            record["perf/time_per_step"] = record["timing_s/step"]
        return record

    def _spread(self, name: str, values: Tensor) -> None:
        if not len(values):  # Every token was rejected.
            return
        values = values.double()
        for statistic, value in (("mean", values.mean()), ("max", values.max()), ("min", values.min())):
            self.add(f"{name}/{statistic}", value.item())
