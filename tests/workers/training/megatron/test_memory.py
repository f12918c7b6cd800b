"""What the offload and recomputation keys do, seen from inside a rank."""

import contextlib

import pytest

from tests.support.megatron_runs import MEGATRON, TRANSFORMER, Gauge, layout, needs_megatron
from tests.support.ranks import ForkedExecutor
from tests.support.reading import checked_job
from tests.support.runs import MODEL
from trainer.metrics.step import StepMetrics
from trainer.roles.worker_groups import Roles
from trainer.step.ppo import PPOStep
from workers.cluster.group import WorkerGroup

KINDS = {"param", "grad", "optimizer"}


@needs_megatron
@pytest.mark.slow
@pytest.mark.parametrize(
    ("offloaded", "changes", "recomputed"),
    [
        ("param", {}, [2, 1, 0]),
        ("grad", {f"{TRANSFORMER}.recompute_num_layers": 2}, [2, 0, 1]),
        ("optimizer", {f"{TRANSFORMER}.recompute_method": "block"}, [0]),
        (None, {f"{TRANSFORMER}.recompute_granularity": None}, []),
        pytest.param(None, {f"{MODEL}.gradient_checkpointing_layers": 2}, [1, 0], marks=pytest.mark.exhaustive),
        pytest.param(None, {f"{MODEL}.enable_gradient_checkpointing": False}, [], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_what_is_held_while_the_engine_works_and_what_is_recomputed(one_step, offloaded, changes, recomputed):
    changes = {**changes, **layout(1), f"{MEGATRON}.dtype": "bf16"}
    job = checked_job(one_step | changes | {f"{MEGATRON}.{kind}_offload": kind == offloaded for kind in KINDS})
    with contextlib.closing(ForkedExecutor()) as executor:
        roles = Roles(job, executor)
        roles.start()
        gauge = WorkerGroup("gauge", roles.pools["actor"], Gauge)
        gauge.wait_until_started()
        PPOStep(job, roles).run(1, StepMetrics(1))
        roles.rollout.sync_weights()
        assert gauge.broadcast(Gauge.read) == [(KINDS - {offloaded}, [0, 1, 2, *recomputed])]
