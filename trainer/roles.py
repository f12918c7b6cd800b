"""Starts the worker groups of a job, and gives the loop one plain call for each thing they do."""

from collections.abc import Callable
from pathlib import Path

from conf.errors import RunFailure
from trainer.data.images import BadRow
from trainer.data.rows import Row
from trainer.experience import Rollout
from trainer.job import Job
from workers.actor import ActorWorker
from workers.batch import Group, Objective, Prompt
from workers.cluster.group import Executor, Pending, WorkerGroup
from workers.cluster.host import WorkerInfo
from workers.device import Device
from workers.ref import RefWorker
from workers.reward.worker import RewardRequest, RewardWorker
from workers.rollout.engine import Sampling
from workers.rollout.native import NativeEngine
from workers.training.backend import PassResult
from workers.training.micro_batches import MicroBatchLimit


class Roles:
    def __init__(self, job: Job, executor: Executor, on_start: Callable[[list[WorkerInfo]], None]) -> None:
        self.encoder = job.encoder
        self.executor = executor
        self.config = config = job.config.actor_rollout_ref
        device, temperature = Device.of_kind(job.config.trainer.device), config.rollout.temperature
        ranks = executor.model_processes(device.kind)
        reward = job.config.reward

        self.actor = WorkerGroup("actor", ranks, ActorWorker, config.model, config.actor.optim, device, temperature)
        self.reward = WorkerGroup(
            "reward", executor.reward_processes(reward.num_workers), RewardWorker, reward.custom_reward_function
        )
        on_start(self.actor.wait_until_started())
        self.rollout = WorkerGroup(
            "rollout", ranks, NativeEngine, config.rollout, device, job.encoder.tokenizer.eos_token_id
        )
        on_start(self.rollout.wait_until_started())
        if config.actor.use_kl_loss:
            self.ref = WorkerGroup("ref", ranks, RefWorker, config.model, device, temperature)
            on_start(self.ref.wait_until_started())
        on_start(self.reward.wait_until_started())

    def generate(self, rows: list[Row], sampling: Sampling) -> list[Group]:
        prompts = [self._encode(row) for row in rows]
        responses = self.rollout.scatter(NativeEngine.generate, prompts, sampling)()
        return list(map(Group, prompts, responses))

    def start_scoring(self, rows: list[Row], groups: list[Group]) -> Pending[list[Rollout]]:
        """Rewards have their own processes, so they work while the model does."""
        texts = [[self.encoder.decode(response.token_ids) for response in group.responses] for group in groups]
        requests = [
            RewardRequest(row.where, row.data_source, text, row.ground_truth, row.extra_info)
            for row, group_texts in zip(rows, texts, strict=True)
            for text in group_texts
        ]
        pending = self.reward.scatter(RewardWorker.score, requests)

        def collect() -> list[Rollout]:
            rewards = iter(pending())
            return [
                Rollout(row, group, group_texts, [next(rewards) for _ in group_texts])
                for row, group, group_texts in zip(rows, groups, texts, strict=True)
            ]

        return collect

    def old_pass(self, groups: list[Group]) -> PassResult:
        limit = self._limit(self.config.rollout.log_prob_micro_batch_size_per_gpu)
        return self.actor.broadcast(ActorWorker.score, groups, limit)[0]

    def ref_pass(self, groups: list[Group]) -> PassResult:
        limit = self._limit(self.config.ref.log_prob_micro_batch_size_per_gpu)
        return self.ref.broadcast(RefWorker.score, groups, limit)[0]

    def update_actor(self, groups: list[Group], objective: Objective, learning_rate: float) -> PassResult:
        return self.actor.broadcast(ActorWorker.update, groups, self._limit(None), objective, learning_rate)[0]

    def save_actor(self, folder: Path) -> None:
        self.actor.broadcast(ActorWorker.save, folder)

    def describe_devices(self) -> list[str]:
        return self.actor.broadcast(ActorWorker.describe_device)

    def _limit(self, responses: int | None) -> MicroBatchLimit:
        actor = self.config.actor
        return MicroBatchLimit(responses or actor.ppo_micro_batch_size_per_gpu, actor.ppo_max_token_len_per_gpu)

    def _encode(self, row: Row) -> Prompt:
        try:
            return self.encoder.encode(row, self.executor.share)
        except BadRow as problem:
            raise RunFailure(f"{row.where}: {problem}. Fix or remove the row.") from None
