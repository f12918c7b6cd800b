"""Real ranks without Ray's start-up: each is forked from a server that has done the imports once."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import pkgutil
import queue
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import FIRST_EXCEPTION, Future, ProcessPoolExecutor, wait
from pathlib import Path
from unittest import mock

from conf.schema import RayInitConfig
from tests.support.runs import run_in_process, watching_gradients
from trainer.main_ppo import main
from workers.cluster.inline import InlineExecutor
from workers.cluster.worker_process import CallFailure, WorkerProcess

FORKS = multiprocessing.get_context("forkserver")
_FAMILIES = ("qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "idefics3", "qwen3_5", "qwen3_5_moe", "gemma3")
FORKS.set_forkserver_preload(
    [
        "tests.support.shortcuts",
        __name__,
        "trainer.run.launch",
        "peft",
        "numpy.ma",
        "workers.training.megatron.backend",
    ]  # The last only where it is installed.
    + [f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES]
)
HANG_S = 300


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
    """Like Ray's actors, each rank queues the calls of any thread, and runs them in order."""

    is_inline = False

    def __init__(self, ranks, gradients, ray_init):
        self.gradients, self.processes, self.queues = gradients, [], []
        for rank in range(ranks):
            ours, theirs = FORKS.Pipe()
            self.processes.append(FORKS.Process(target=_serve, args=(rank, theirs, ray_init), daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.queues.append(queue.SimpleQueue())
            threading.Thread(target=self._relay, args=(rank, ours), daemon=True).start()

    def __len__(self):
        return len(self.processes)

    def send(self, action, role, arguments, first_rank=0):
        futures = {rank: Future() for rank, _ in enumerate(arguments, first_rank)}
        for (rank, future), own in zip(futures.items(), arguments, strict=True):
            self.queues[rank].put((pickle.dumps((action, role, *own)), future))

        def results():
            done, waiting = wait(futures.values(), HANG_S, FIRST_EXCEPTION)
            for future in futures.values():
                if future in done:
                    future.result()
            assert not waiting, f"ranks {[rank for rank in futures if futures[rank] in waiting]} hang in {role}'s call"
            return [future.result() for future in futures.values()]

        return results

    def _relay(self, rank, pipe):
        for message, future in iter(self.queues[rank].get, None):
            try:
                pipe.send_bytes(message)
                result, gradients = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                result, gradients = CallFailure(rank, "", is_death=True), []
            self.gradients += gradients if rank == 0 else []
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
        pipe.close()

    def close(self):
        for process, calls in zip(self.processes, self.queues, strict=True):
            process.kill()
            process.join()
            calls.put(None)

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

    def reward_pool(self, count, gpus_each, shares_devices, name="reward"):
        """Processes of their own only where a test wants to get into them."""
        return self._pool(count) if "worker_process_setup_hook" in self.ray_init.runtime_env else self.rewards

    def _pool(self, ranks):
        self.pools.append(ForkedPool(ranks, self.gradients, self.ray_init))
        return self.pools[-1]

    def release(self):
        super().release()
        for pool in self.pools:
            pool.close()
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


def _call(name, *arguments):
    return pkgutil.resolve_name(name)(*arguments)


def in_a_fork(name, *arguments):
    """Returns the result of `module:function`, which is imported and called in a process of its own."""
    with ProcessPoolExecutor(1, FORKS) as process:
        return process.submit(_call, name, *arguments).result()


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
