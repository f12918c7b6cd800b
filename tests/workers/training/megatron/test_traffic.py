"""When Megatron's ranks sum their gradients, and what they send in a weight sync."""

import contextlib
import math

import pytest

from tests.support.megatron_runs import MEGATRON, Traffic, layout, needs_megatron
from tests.support.ranks import ForkedExecutor
from tests.support.reading import checked_job
from tests.support.runs import ACTOR
from trainer.metrics.step import StepMetrics
from trainer.roles.worker_groups import Roles
from trainer.step.ppo import PPOStep
from workers.cluster.group import WorkerGroup


@needs_megatron
@pytest.mark.slow
def test_sums_overlap_the_backward_pass_and_a_sync_sends_each_weight_once(one_step):
    changes = {f"{MEGATRON}.override_ddp_config.bucket_size": 20000, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 3}
    job = checked_job(one_step | layout(2) | changes)
    with contextlib.closing(ForkedExecutor()) as executor:
        roles = Roles(job, executor)
        roles.start()
        traffic, step = WorkerGroup("traffic", roles.pools["actor"], Traffic), PPOStep(job, roles)
        traffic.wait_until_started()
        step.run(1, StepMetrics(1))
        buckets = len(traffic.broadcast(Traffic.sums)[0])  # In its first update Megatron only counts the gradients.
        step.run(2, StepMetrics(2))
        assert buckets > 2 and traffic.broadcast(Traffic.sums) == [[True] * buckets] * 2
        elements = sum(map(math.prod, job.models["actor"].shapes.values()))
        assert traffic.broadcast(Traffic.gather) == [{"broadcast_.default": elements}] * 2
