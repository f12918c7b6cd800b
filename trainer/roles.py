"""Starts the worker groups of a job, and gives the loop one plain call for each thing they do."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainer.data.rows import Row
from trainer.experience import Rollout
from trainer.job import Job
from trainer.rewards import Tally, run_facts
from workers.actor import ActorWorker
from workers.batch import Group, Objective, Prompt, TokenScores, TokenValues
from workers.cluster.group import Executor, Pending, WorkerGroup
from workers.cluster.host import WorkerInfo
from workers.critic import CriticWorker
from workers.device import Device
from workers.ref import RefWorker
from workers.reward.messages import Problem, Request
from workers.reward.worker import RewardWorker
from workers.rollout.engine import Sampling
from workers.rollout.native import NativeEngine
from workers.training.backend import PassResult, UpdateResult
from workers.training.micro_batches import MicroBatchLimit


class Roles:
    def __init__(self, job: Job, executor: Executor, on_start: Callable[[list[WorkerInfo]], None]) -> None:
        self.encoder = job.encoder
        self.executor = executor
        self.config = config = job.config.actor_rollout_ref
        device, temperature = Device.of_kind(job.config.trainer.device), config.rollout.temperature
        ranks = executor.model_processes(device.kind)
        reward = job.config.reward
        self.tally = Tally(job.rewards, reward.fallback_score)

        self.actor = WorkerGroup("actor", ranks, ActorWorker, config.model, config.actor.optim, device, temperature)
        scorers = executor.reward_processes(reward.num_workers, reward.num_gpus)
        self.reward = WorkerGroup(
            "reward", scorers, RewardWorker, reward, run_facts(job.config, job.total_steps, job.columns)
        )
        on_start(self.actor.wait_until_started())
        self.rollout = WorkerGroup(
            "rollout", ranks, NativeEngine, config.rollout, device, job.encoder.tokenizer.eos_token_id
        )
        on_start(self.rollout.wait_until_started())
        if job.config.needs_reference:
            self.ref = WorkerGroup("ref", ranks, RefWorker, config.model, device, temperature)
            on_start(self.ref.wait_until_started())
        if job.config.needs_critic:
            self.critic_config = critic = job.config.critic
            model = replace(config.model, path=critic.model.path or config.model.path)
            self.critic = WorkerGroup("critic", ranks, CriticWorker, model, critic.optim, device)
            on_start(self.critic.wait_until_started())
        on_start(self.reward.wait_until_started())

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Group]:
        responses = self.rollout.scatter(NativeEngine.generate, prompts, sampling)()
        return list(map(Group, prompts, responses))

    def start_scoring(self, rows: list[Row], groups: list[Group], step: int) -> Pending[list[Rollout]]:
        """Rewards have their own processes, so they work while the model does."""
        requests = [self._requests(row, group, step) for row, group in zip(rows, groups, strict=True)]
        pending = self.reward.scatter(RewardWorker.score, requests)

        def collect() -> list[Rollout]:
            rewards = self.tally.combine(requests, pending())
            texts = ([request.response for request in group] for group in requests)
            return list(map(Rollout, rows, groups, texts, rewards))

        return collect

    def old_pass(self, groups: list[Group]) -> PassResult[TokenScores]:
        limit = self._limit(self.config.rollout.log_prob_micro_batch_size_per_gpu)
        return self.actor.broadcast(ActorWorker.score, groups, limit)[0]

    def ref_pass(self, groups: list[Group]) -> PassResult[TokenScores]:
        limit = self._limit(self.config.ref.log_prob_micro_batch_size_per_gpu)
        return self.ref.broadcast(RefWorker.score, groups, limit)[0]

    def value_pass(self, groups: list[Group]) -> PassResult[TokenValues]:
        limit = self._limit(self.critic_config.ppo_micro_batch_size_per_gpu)
        return self.critic.broadcast(CriticWorker.score, groups, limit)[0]

    def update_actor(
        self, groups: list[Group], objective: Objective[TokenScores], rate: float
    ) -> UpdateResult[TokenScores]:
        return self.actor.broadcast(ActorWorker.update, groups, self._limit(None), objective, rate)[0]

    def update_critic(
        self, groups: list[Group], objective: Objective[TokenValues], rate: float
    ) -> UpdateResult[TokenValues]:
        limit = self._limit(self.critic_config.ppo_micro_batch_size_per_gpu)
        return self.critic.broadcast(CriticWorker.update, groups, limit, objective, rate)[0]

    def save_actor(self, folder: Path) -> None:
        self.actor.broadcast(ActorWorker.save, folder)

    def describe_devices(self) -> list[str]:
        return self.actor.broadcast(ActorWorker.describe_device)

    def _limit(self, responses: int | None) -> MicroBatchLimit:
        actor = self.config.actor
        return MicroBatchLimit(responses or actor.ppo_micro_batch_size_per_gpu, actor.ppo_max_token_len_per_gpu)

    def _requests(self, row: Row, group: Group, step: int) -> list[Request]:
        problem = Problem(
            where=row.where,
            data_source=row.data_source,
            answer=row.answer,
            extra_info=row.extra_info,
            columns=row.columns,
            media=row.media_columns,
            messages=row.messages,
            prompt=self.encoder.render(row),
            prompt_ids=group.prompt.token_ids.tolist(),
            step=step,
        )
        return [
            Request(
                problem,
                response=self.encoder.decode(response.token_ids),
                raw_response=self.encoder.decode(response.token_ids, keep_special=True),
                response_ids=response.token_ids,
                truncated=response.truncated,
            )
            for response in group.responses
        ]
