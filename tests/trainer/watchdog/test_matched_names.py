"""The watchdog matches files, an exception and worker methods by name, so a rename must not leave it behind."""

import traceback

import pytest

from conf.errors import RunFailure
from trainer.watchdog.diagnosis import Phase, diagnose_error, diagnose_stall
from trainer.watchdog.monitored_executor import WorkerStatus
from trainer.watchdog.phases import phase_of
from workers.actor import ActorWorker
from workers.cluster.rendezvous import StoreAddress
from workers.cluster.weight_update_group import WeightUpdateGroup
from workers.cluster.worker_process import WorkerProcess
from workers.liveness.heartbeat import WORKER
from workers.liveness.node_probe import ProcessStatus
from workers.model_worker import ModelWorker
from workers.rank import RankContext
from workers.rollout.engine import Engine


def worker_inside(function, rank):
    """Returns a busy worker whose main thread is in `function`, with a stack in faulthandler's format."""
    code = function.__code__
    stack = f'Thread 0x1 (most recent call first):\n  File "{code.co_filename}", line 1 in {code.co_name}\n'
    process = ProcessStatus("actor", rank, WORKER, "here", 1, "running", 0, 0, stack)
    return WorkerStatus("actor", rank, ["actor"], "update", [process], has_died=False, is_cut_off=False)


@pytest.mark.parametrize("waiting_function", [StoreAddress.connect, WeightUpdateGroup.receive])
def test_a_rank_that_waits_in_one_of_our_files_is_not_the_culprit(waiting_function):
    workers = [worker_inside(waiting_function, 0), worker_inside(WorkerProcess.run, 1)]
    text = diagnose_stall(workers, Phase("update", 3), "9 s", driver_stack="").text
    assert text.startswith("actor rank 1 is behind") and "Ranks that wait for it: 1." in text


@pytest.mark.parametrize(("error", "may_restart"), [(RunFailure("planted"), False), (KeyError("planted"), True)])
def test_only_a_run_failure_rules_out_a_restart(error, may_restart):
    details = "".join(traceback.format_exception(error))
    assert diagnose_error(worker_inside(WorkerProcess.run, 0), details, Phase("update", 3)).may_restart == may_restart


@pytest.mark.parametrize(
    ("role", "method", "phase"),
    [
        ("actor", WorkerProcess.attach, "start-up"),
        ("actor", WorkerProcess.create, "start-up"),
        ("actor", ModelWorker.load, "start-up"),
        ("actor", ActorWorker.send_weights, "weight sync"),
        ("rollout", Engine.missing_weights, "weight sync"),
        ("rollout", Engine.pull_weights, "weight sync"),
        ("rollout", Engine.receive_weights, "weight sync"),
        ("rollout", Engine.wake_up, "weight sync"),
        ("rollout", Engine.advance, "generation"),
        ("actor", ModelWorker.infer, "old log-probs"),
        ("ref", ModelWorker.infer, "ref"),
        ("critic", ModelWorker.infer, "values"),
        ("actor", ModelWorker.update, "update"),
        ("critic", ModelWorker.update, "critic update"),
        ("actor", ModelWorker.save, "save"),
        ("rollout", Engine.close, "shut-down"),
        ("device", RankContext.close, "shut-down"),
        ("device", RankContext.enter_step, "bookkeeping"),
    ],
)
def test_each_worker_method_has_its_phase(role, method, phase):
    assert phase_of(role, method.__name__) == phase
