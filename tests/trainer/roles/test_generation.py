"""How the driver hands groups to replicas and to reward workers, on ranks that are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tests.support import slow_replica
from tests.support.comparison import assert_run_equals_oracle
from tests.support.oracle import Oracle
from tests.support.runs import FSDP, RANKS, ROLLOUT, as_arguments
from tests.support.samples import RECORDS, write_records
from trainer.cli.compose import compose_runs
from trainer.roles.reward_group import RewardWorkerGroup
from trainer.roles.reward_stream import RewardStream
from trainer.roles.rollout_group import RolloutWorkerGroup
from workers.batch import Prompt, Response
from workers.cluster.group import WorkerGroup
from workers.cluster.worker_process import CallFailure, WorkerProcess
from workers.rank import ROLE
from workers.rollout.engine import STEPS_PER_CALL, Engine, SamplingParams
from workers.rollout.requests import RequestResult

PATIENCE_S = 20
PROMPTS = [Prompt(row, torch.zeros(1), torch.zeros(1), torch.zeros(1, 1), ()) for row in range(20)]
SAMPLING = SamplingParams(n=2, max_tokens=9, seed=0, step=1)
MAX_RUNNING = 4  # A replica then holds three groups.


class ThreadPool:
    is_inline = False

    def __init__(self, ranks):
        self.hosts, self.threads = list(map(WorkerProcess, range(ranks))), [ThreadPoolExecutor(1) for _ in range(ranks)]

    def __len__(self):
        return len(self.hosts)

    def send(self, action, role, arguments, first_rank=0):
        ranks = enumerate(arguments, first_rank)
        calls = [self.threads[rank].submit(getattr(self.hosts[rank], action), role, *own) for rank, own in ranks]
        return lambda: [call.result() for call in calls]


def started(ranks, factory, *arguments):
    workers = WorkerGroup("role", ThreadPool(ranks), factory, *arguments)
    workers.wait_until_started()
    return workers, [host.workers["role"] for host in workers.pool.hosts]


class CountingEngine(Engine):
    """Answers with a request's row and sample, after `steps_for(row, sample)` steps. It steps only while it may."""

    def __init__(self, host, replica_size, steps_for):
        host.workers[ROLE] = None
        super().__init__(host, SimpleNamespace(device=None), {})
        self.is_first, self.steps_for = host.rank % replica_size == 0, steps_for
        self.may_step, self.left, self.events, self.calls = threading.Event(), {}, [], 0
        self.may_step.set()

    def advance(self, groups, more_to_come):
        self.calls += 1
        return super().advance(groups, more_to_come) * self.is_first

    def submit(self, groups):
        self.events.append([group.prompt.row for group in groups])
        for request in (request for group in groups for request in group.requests):
            self.left[request] = self.steps_for(*request.seed[3:5])

    def step(self):
        assert self.may_step.wait(PATIENCE_S)
        running = list(self.left)[:MAX_RUNNING]
        self.events.append(len(running))
        self.left |= {request: self.left[request] - 1 for request in running}
        ended = [request for request in running if not self.left[request] and not self.left.pop(request)]
        return [RequestResult(own.id, Response.sampled(own.seed[3:5], [0, 0], ())) for own in reversed(ended)]

    @property
    def rows(self):
        return [row for event in self.events if isinstance(event, list) for row in event]

    _abort = release_device = _load = None


def replicas(count, size=1, is_deterministic=False, steps_for=lambda row, sample: 1 + (5 * row + 3 * sample) % 7):
    workers, engines = started(count * size, CountingEngine, size, steps_for)
    setup = SimpleNamespace(replica_size=size, max_running=MAX_RUNNING)
    return RolloutWorkerGroup(workers, setup, None, is_deterministic), engines


def after(count, event):
    """Returns an `on_group` that sets the event at this many groups."""
    seen = []
    return lambda index, _: seen.append(index) or (len(seen) == count and event.set())


@pytest.mark.parametrize(("is_deterministic", "share"), [(False, 3), (True, 10)])
def test_a_slow_replica_gets_fewer_groups_and_the_order_is_kept(is_deterministic, share):
    rollout, (slow, fast) = replicas(2, is_deterministic=is_deterministic)
    slow.may_step.clear()
    counts = []
    generation = rollout.submit(PROMPTS, SAMPLING, after(20 - share, slow.may_step))
    groups = generation.wait(lambda done, total: counts.append((done, total)))
    assert slow.rows == list(range(share)) and fast.rows[:10] == list(range(10, 20))
    assert sorted(slow.rows + fast.rows) == [group.prompt.row for group in groups] == list(range(20))
    for row, group in enumerate(groups):
        assert [response.token_ids.tolist() for response in group.responses] == [[row, 0], [row, 1]]
    assert counts == sorted(counts) and counts[-1] == (20, 20)


def test_the_ranks_of_a_replica_stay_in_lockstep():
    rollout, engines = replicas(2, size=2)
    assert len(rollout.submit(PROMPTS, SAMPLING).wait()) == 20
    assert engines[0].events == engines[1].events != engines[2].events == engines[3].events


def test_an_engine_goes_on_while_the_driver_is_busy():
    """The driver is held up by the first group, until the engine has begun the second's last step."""
    rollout, (engine,) = replicas(1, steps_for=lambda row, _: 3 * STEPS_PER_CALL * (row + 1))
    step, is_done, waits = engine.step, threading.Event(), []
    engine.step = lambda: (step(), engine.left or is_done.set())[0]
    rollout.submit(PROMPTS[:2], SAMPLING, lambda *_: waits.append(is_done.wait(PATIENCE_S))).wait()
    assert waits == [True, True]


def test_long_responses_cost_the_driver_a_call_for_each_group():
    rollout, engines = replicas(2, steps_for=lambda row, sample: 1000 + 100 * row + 10 * sample)
    rollout.submit(PROMPTS[:4], SAMPLING).wait()
    assert [engine.calls for engine in engines] == [3, 3]  # The last is the one that was queued ahead.


def test_a_failure_is_raised_while_another_replica_works_and_the_queued_call_does_not_run():
    rollout, (working, failing) = replicas(2)
    working.may_step.clear()
    steps = []
    failing.step = lambda: steps.append(1) or 1 / 0
    with pytest.raises(CallFailure, match="ZeroDivisionError"):
        rollout.submit(PROMPTS, SAMPLING).wait()
    working.may_step.set()
    rollout.workers.pool.threads[1].shutdown()
    assert (failing.calls, len(steps)) == (2, 1)


class Scorer:
    def __init__(self, host, may_answer):
        self.calls, self.may_answer, self.has_begun = [], may_answer, threading.Event()

    def decode_and_score(self, groups):
        self.calls.append(groups)
        self.has_begun.set()
        assert self.may_answer.wait(PATIENCE_S)
        return [10 * group for group in groups]


@pytest.mark.parametrize(
    ("in_whole_slices", "calls"), [(False, [[[4], [0, 2]], [[5], [1, 3]]]), (True, [[[0, 1, 2]], [[3, 4, 5]]])]
)
def test_a_reward_worker_gets_what_has_finished_or_its_whole_slice(in_whole_slices, calls):
    workers, scorers = started(2, Scorer, may_answer := threading.Event())
    stream = RewardStream(workers, 6, in_whole_slices)
    for index in (5, 4, 2, 3, 0, 1):
        stream.add({index: index})
        assert in_whole_slices or scorers[index % 2].has_begun.wait(PATIENCE_S)
    may_answer.set()
    assert stream.wait() == [0, 10, 20, 30, 40, 50]
    assert [scorer.calls for scorer in scorers] == calls


SERVED = {"reward.reward_model.enable": True, "reward.reward_model.model_path": "a/b", "reward.functions": "[judge]"}


@pytest.mark.parametrize(
    ("changes", "overlaps"),
    [
        ({}, True),
        ({f"{FSDP}.full_determinism": True}, False),
        ({"reward.shared_gpu_memory_gb": 1}, False),
        (SERVED, False),
        ({**SERVED, "reward.reward_model.enable_resource_pool": True}, True),
    ],
    ids=str,
)
def test_rewards_wait_for_the_engine_if_they_share_its_devices(changes, overlaps):
    (config,) = compose_runs(as_arguments({"device": "cpu", **changes}))
    workers = SimpleNamespace(pool=ThreadPool(1))
    assert RewardWorkerGroup(workers, None, None, config).overlaps_generation == overlaps


@pytest.mark.slow
def test_a_run_scores_groups_while_a_slow_replica_holds_its_first(train, checkpoint, tmp_path):
    """In the step and in validation, rank 0 starts only once six of the eight groups are scored."""
    rows = write_records(tmp_path / "rows.parquet", RECORDS * 2)
    settings = {RANKS: 2, f"{ROLLOUT}.max_num_seqs": 3, "data.train_files": rows, "data.train_batch_size": 8}
    settings |= {"data.val_files": rows, f"{ROLLOUT}.val_kwargs.n": 3, f"{ROLLOUT}.val_kwargs.do_sample": True}
    settings |= {"trainer.val_before_train": False, "trainer.test_freq": 1, "reward.num_workers": 2}
    run = train({**settings, **slow_replica.settings(tmp_path / "scored")})
    assert (tmp_path / "scored").stat().st_size == 2 * slow_replica.RESPONSES
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS * 2))
    alone = train({key: value for key, value in settings.items() if key != RANKS})
    for name in ("row", "response_ids", "score"):
        assert [line[name] for line in run.rollouts()] == [line[name] for line in alone.rollouts()]
