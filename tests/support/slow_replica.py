"""Holds rank 0's engine back until the other replica's groups are scored. Every worker loads this module."""

import contextlib
import itertools
import os
import time
from pathlib import Path

from tests.support.scores import compute_score
from workers.cluster.worker_process import WorkerProcess

RESPONSES, HELD = 24, 6  # In a batch, and on rank 0.
_RUNTIME = "ray_kwargs.ray_init.runtime_env"


def settings(log):
    log.touch()
    hook = {f"{_RUNTIME}.worker_process_setup_hook": f"{__name__}.arm", f"{_RUNTIME}.env_vars.SCORED": log}
    return {**hook, "reward.custom_reward_function.path": __file__, "reward.custom_reward_function.name": "score"}


def score(solution_str, **_):
    with open(os.environ["SCORED"], "a") as log:
        log.write(".")
    return compute_score(solution_str)


def arm():
    log, make, batches, needed = Path(os.environ["SCORED"]), WorkerProcess.__init__, itertools.count(1), [0]

    @contextlib.contextmanager
    def before(call):
        if call == "rollout.wake_up":
            needed[0] = next(batches) * RESPONSES - HELD
        deadline = time.monotonic() + 60
        while call == "rollout.advance" and log.stat().st_size < needed[0]:
            assert time.monotonic() < deadline, f"{log.stat().st_size} of {needed[0]} responses were scored"
            time.sleep(0.02)
        yield

    def make_and_arm(host, rank):
        make(host, rank)
        host.label = contextlib.nullcontext if rank else before

    WorkerProcess.__init__ = make_and_arm
