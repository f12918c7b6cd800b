"""Measures the driver's CPU time and peak memory for each response token of a step, with stubs for all workers.

The driver's code is the real one. What it sends is pickled and what it receives is unpickled, as under Ray.
"""

import json
import multiprocessing
import pickle
import re
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from trainer.cli.compose import compose_runs
from trainer.metrics.step import StepMetrics
from trainer.plan.check import check_job
from trainer.roles.worker_groups import Roles
from trainer.step.ppo import PPOStep
from workers.batch import Prompt, Response
from workers.cluster.group import Pending, Pool, PoolShape, T
from workers.object_ref import LocalRef
from workers.reward.messages import RewardResult, ScoredGroup, TokenizedGroup
from workers.rollout.requests import GroupRequest, RequestResult
from workers.training.backend import RankUpdate
from workers.training.balance import MicroBatch

RANKS, GROUP_SIZE, PROMPT_TOKENS, CHARACTERS_PER_TOKEN = 64, 16, 500, 4
STEPS = 7  # The median leaves out the few steps that a full garbage collection falls into.
LOG_PROB = -1.0


@dataclass(frozen=True)
class Shape:
    """The size of a step."""

    prompts: int
    response_tokens: int
    first_response_tokens: int | None = None  # If set, one response of the step has this length instead.

    @property
    def longest(self) -> int:
        return self.first_response_tokens or self.response_tokens

    @property
    def tokens(self) -> int:
        return (self.prompts * GROUP_SIZE - 1) * self.response_tokens + self.longest


@dataclass
class StubRank:
    """Answers every role's calls with results of the right size. Calls that are not listed return None."""

    shape: Shape
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    rows: dict[int, list[int]] = field(default_factory=dict)

    def device_bytes(self) -> int:
        return 80 * 2**30

    def missing_weights(self) -> set[str]:
        return set()

    def submit(self, requests: list[Any], batch_id: int) -> None:
        self.rows[batch_id] = [request.row.number for request in requests]

    def collect(self, batch_id: int) -> list[Prompt]:
        tokens = torch.arange(PROMPT_TOKENS) % 100
        return [Prompt(row, tokens.clone(), tokens < 0, tokens.repeat(3, 1), ()) for row in self.rows.pop(batch_id)]

    def advance(self, groups: list[GroupRequest], more_to_come: bool) -> list[RequestResult]:
        def response(row: int, index: int) -> Response:
            is_first = row % self.shape.prompts == index == 0
            length = self.shape.longest if is_first else self.shape.response_tokens
            return Response.sampled(self.random.integers(100, size=length), np.full(length, LOG_PROB), ())

        return [
            RequestResult(request.id, response(group.prompt.row, index))
            for group in groups
            for index, request in enumerate(group.requests)
        ]

    def decode_and_score(self, groups: list[TokenizedGroup]) -> list[ScoredGroup]:
        return [
            ScoredGroup(
                ["x" * CHARACTERS_PER_TOKEN * len(token_ids) for token_ids in group.response_ids],
                [[RewardResult(self.random.random(), is_plain_number=True)] for _ in group.response_ids],
            )
            for group in groups
        ]

    def infer(self, batches: LocalRef[list[MicroBatch]]) -> list[np.ndarray]:
        sizes = [sum(batch.response_lengths) for batch in batches.get() if batch.groups]
        return [self.random.normal(LOG_PROB, 1e-4, (2, size)).astype(np.float32) for size in sizes]

    def update(self, batches: LocalRef[list[MicroBatch]], lr: float) -> RankUpdate:
        return RankUpdate(self.infer(batches), {"loss": 0.0}, 1.0, True, [])


@dataclass
class StubPool:
    """A pool of stub ranks in the driver's process. The stubs' own work is taken off the executor's clock."""

    executor: "StubExecutor"
    ranks: list[StubRank]
    is_inline: bool = False  # The driver uses its threads, as under Ray.

    def __len__(self) -> int:
        return len(self.ranks)

    def send(
        self, action: str, role: str, arguments: Sequence[tuple[Any, ...]], first_rank: int = 0
    ) -> Pending[list[Any]]:
        if action != "run":
            return list
        results = []
        for rank, (method, items) in enumerate(arguments, first_rank):
            with self.executor.lock:
                self.executor.serialize([item for item in items if not isinstance(item, LocalRef)])
                start = time.thread_time()
                answer = pickle.dumps(getattr(self.ranks[rank], method, lambda *_: None)(*items))
                self.executor.stub_seconds += time.thread_time() - start
            results.append(pickle.loads(answer))
        return lambda: results

    def cause_of_death(self, rank: int) -> str:
        return ""


@dataclass
class StubExecutor:
    """Makes pools of stub ranks, and counts the bytes that the driver sends them."""

    shape: Shape
    stub_seconds: float = 0.0
    bytes_sent: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)  # It guards the two counts.

    def serialize(self, value: object) -> None:
        self.bytes_sent += len(pickle.dumps(value))

    def driver_seconds(self) -> float:
        return time.process_time() - self.stub_seconds

    def devices_by_node(self, kind: str) -> list[int]:
        return [RANKS]

    def model_pools(self, kind: str, shapes: dict[str, PoolShape], defaults: dict[str, str]) -> dict[str, Pool]:
        return {role: self.reward_pool(shape.ranks, 0, False) for role, shape in shapes.items()}

    def reward_pool(self, count: int, gpus_each: float, shares_devices: bool, name: str = "reward") -> Pool:
        return StubPool(self, [StubRank(self.shape) for _ in range(count)])

    def share(self, value: T) -> LocalRef[T]:
        self.serialize(value)
        return LocalRef(value)


def stub_step(shape: Shape, folder: Path, overrides: Sequence[str] = ()) -> tuple[PPOStep, StubExecutor]:
    """Builds a GRPO step with a KL loss, token-level IS weights and four mini-batches, on stub ranks."""
    row = json.dumps({"prompt": "What is 1 + 1?", "answer": "2"})
    (folder / "rows.jsonl").write_text(f"{row}\n" * shape.prompts)
    settings = {
        "recipe": "smoke",
        "device": "cpu",
        "rollout_correction": "token_is",
        "data.train_files": folder / "rows.jsonl",
        "data.val_files": "[]",
        "data.train_batch_size": shape.prompts,
        "data.max_response_length": shape.longest,
        "actor_rollout_ref.rollout.n": GROUP_SIZE,
        "actor_rollout_ref.actor.ppo_mini_batch_size": shape.prompts // 4,
        "actor_rollout_ref.actor.use_kl_loss": True,
        "reward.num_workers": 8,
        "trainer.n_gpus_per_node": RANKS,
        "trainer.device_memory_gb": 80,
        "trainer.total_training_steps": STEPS,
    }
    (config,) = compose_runs([*(f"{key}={value}" for key, value in settings.items()), *overrides])
    job, executor = check_job(config), StubExecutor(shape)
    roles = Roles(job, executor)
    roles.start()
    return PPOStep(job, roles), executor


def _resident_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def measure(shape: Shape) -> tuple[float, int, int]:
    """Returns a step's median CPU seconds, the growth of peak resident memory in bytes, and the bytes sent."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        algorithm, executor = stub_step(shape, Path(folder))
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before, seconds, executor.bytes_sent = _resident_bytes("VmRSS"), [], 0
        for step in range(1, STEPS + 1):
            start = executor.driver_seconds()
            algorithm.run(step, StepMetrics(step))
            seconds.append(executor.driver_seconds() - start)
    return median(seconds), _resident_bytes("VmHWM") - before, executor.bytes_sent // STEPS


def main() -> None:
    shapes = {
        "256 x 16 x 4,000": Shape(256, 4000),
        "64 x 16 x 400": Shape(64, 400),
        "the same, one of 16,000": Shape(64, 400, 16000),
    }
    print(f"{'prompts x n x tokens':26}{'seconds':>9}{'us a token':>12}{'peak MiB':>10}{'B a token':>11}{'B sent':>8}")
    for label, shape in shapes.items():
        # Each shape gets a new process, since memory that was freed stays resident.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak, sent = process.submit(measure, shape).result()
        tokens = shape.tokens
        print(
            f"{label:26}{seconds:9.2f}{1e6 * seconds / tokens:12.3f}{peak / 2**20:10.0f}"
            f"{peak / tokens:11.1f}{sent / tokens:8.1f}"
        )


if __name__ == "__main__":
    main()
