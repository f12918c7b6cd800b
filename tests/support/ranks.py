"""Real ranks without Ray's start-up: each is forked from a server that has done the imports once."""

import contextlib
import functools
import gc
import multiprocessing
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import transformers

from conf.schema import RayInitConfig
from tests.support.runs import run_in_process, watching_gradients
from trainer.main_ppo import main
from workers.cluster.inline import InlineExecutor
from workers.cluster.worker_process import CallFailure, WorkerProcess

FORKS = multiprocessing.get_context("forkserver")
_FAMILIES = ("qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "idefics3")
FORKS.set_forkserver_preload(
    [
        __name__,
        "trainer.run.launch",
        "peft",
        "workers.training.megatron.backend",
    ]  # The last only where it is installed.
    + [f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES]
)
HANG_S = 300
# Transformers formats each config that it loads for a log line that is not shown, which takes a tenth of a tiny run.
# Set here, this reaches both pytest's process and the forked ones.
transformers.PreTrainedConfig.__repr__ = object.__repr__


def _serve(rank, driver, ray_init):
    os.environ.update(ray_init.env_vars)
    if hook := ray_init.runtime_env.get("worker_process_setup_hook"):
        pkgutil.resolve_name(hook)()
    # NCCL refuses two ranks on one GPU of a host, so each poses as a host of its own.
    os.environ["NCCL_HOSTID"] = str(os.getpid())
    gc.freeze()
    host = WorkerProcess(rank)
    with watching_gradients() as gradients:
        while True:
            action, *arguments = pickle.loads(driver.recv_bytes())
            try:
                result = getattr(host, action)(*arguments)
            except Exception as error:
                result = error
            driver.send_bytes(pickle.dumps((result, gradients)))
            gradients.clear()


class ForkedPool:
    def __init__(self, ranks, gradients, ray_init):
        self.gradients, self.pipes, self.processes = gradients, [], []
        for rank in range(ranks):
            ours, theirs = FORKS.Pipe()
            self.pipes.append(ours)
            self.processes.append(FORKS.Process(target=_serve, args=(rank, theirs, ray_init), daemon=True))
            self.processes[-1].start()
            theirs.close()

    def __len__(self):
        return len(self.pipes)

    def send(self, action, role, arguments):
        for pipe, own in zip(self.pipes, arguments, strict=True):
            with contextlib.suppress(ConnectionError):  # The wait finds that it is dead.
                pipe.send_bytes(pickle.dumps((action, role, *own)))
        return functools.cache(lambda: self.results(f"{role}'s {arguments[0][0]}"))

    def results(self, call):
        """Each call must be awaited before the pool's next."""
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, HANG_S)
            assert ready, f"ranks {list(map(self.pipes.index, waiting))} hang in {call}"
            try:
                results[ready[0]], gradients = pickle.loads(ready[0].recv_bytes())
            except (EOFError, ConnectionError):
                raise CallFailure(self.pipes.index(ready[0]), "", is_death=True) from None
            self.gradients += gradients if ready[0] is self.pipes[0] else []
            if isinstance(results[ready[0]], Exception):
                raise results[ready[0]]
        return [results[pipe] for pipe in self.pipes]

    def cause_of_death(self, rank):
        return ""


class ForkedExecutor(InlineExecutor):
    def __init__(self, gradients=None, ray_init=None):
        super().__init__({})
        self.gradients = [] if gradients is None else gradients
        self.ray_init, self.pools = ray_init or RayInitConfig(), []

    def devices_by_node(self, kind):
        return [8, 8]

    def model_pools(self, kind, shapes, defaults):
        return {role: self._pool(shape.ranks) for role, shape in shapes.items()}

    def reward_pool(self, count, gpus_each, shares_devices):
        """Processes of their own only where a test wants to get into them."""
        return self._pool(count) if "worker_process_setup_hook" in self.ray_init.runtime_env else self.rewards

    def _pool(self, ranks):
        self.pools.append(ForkedPool(ranks, self.gradients, self.ray_init))
        return self.pools[-1]

    def release(self):
        super().release()
        for process in (process for pool in self.pools for process in pool.processes):
            process.kill()
            process.join()
        self.pools = []


def run_on_forked_ranks(folder, settings):
    gradients = []
    with (
        mock.patch(
            "trainer.run.launch.open_executor", lambda _, init: contextlib.closing(ForkedExecutor(gradients, init))
        ),
        mock.patch("trainer.layout.placement.count_devices", lambda kind: 8),
    ):
        return run_in_process(folder, settings, gradients)


def _drive(arguments, environment, working_folder, outputs):
    assert "ray" not in sys.modules  # It reads the environment as it is imported.
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_folder)
    for descriptor, file in enumerate(outputs, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.exit(main(arguments))


def forked_command(*arguments, env, cwd):
    """Does what `runs.command` does, in a driver that is forked and so need not import PyTorch again."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        driver = FORKS.Process(target=_drive, args=(list(map(str, arguments)), env, cwd, outputs))
        driver.start()
        driver.join(2 * HANG_S)
        driver.kill()
        driver.join()
        return subprocess.CompletedProcess(arguments, driver.exitcode, *(file.read_text() for file in outputs))
