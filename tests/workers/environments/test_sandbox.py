import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from conf.errors import ConfigError
from tests.support.turns import row_of, turn
from workers.environments.messages import Message, StepResult
from workers.own_packages import ROOT
from workers.turn import Failure

# Each turn's text is an expression, whose value is the observation.
EVALUATOR = """
    import os, pathlib, signal, subprocess, sys, time
    import numpy as np
    from PIL import Image

    np.random.seed(0)

    def meet(folder, name, count):
        (pathlib.Path(folder) / name).touch()
        while len(os.listdir(folder)) < count:
            time.sleep(0.01)
        return "met"

    class Evaluator:
        def __init__(self, row):
            self.row, self.turns, self.on_close = row, 0, "None"
            eval(row.get("on_start", "None"))

        def step(self, text):
            self.turns += 1
            return str(eval(text)), None, False

        def close(self):
            eval(self.on_close)
"""
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def evaluator(write):
    return write("evaluator.py", EVALUATOR) + ":Evaluator"


@pytest.fixture(scope="module")
def sandbox(start, evaluator):
    return start(environment=evaluator, max_observation_mb=1)


def evaluate(sandbox, episode, text, **row):
    answer = sandbox.step(episode, row_of(**row), turn(text))
    return answer if isinstance(answer, Failure) else answer.messages[0].parts[0]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_episode_keeps_its_process_to_its_end_and_then_another_gets_it(sandbox, tmp_path):
    first, second, third = next(NUMBERS), next(NUMBERS), next(NUMBERS)
    pid = evaluate(sandbox, first, "os.getpid()")
    assert evaluate(sandbox, second, "os.getpid()") != pid
    assert sandbox.step(first, row_of(), turn("self.turns")) == StepResult((Message("user", ("2",)),), None, False)
    evaluate(sandbox, first, f"setattr(self, 'on_close', \"open('{tmp_path}/closed', 'w')\")")
    sandbox.end(first)
    sandbox.end(first)
    assert (tmp_path / "closed").exists()
    assert evaluate(sandbox, third, "os.getpid(), self.turns") == f"({pid}, 1)"


def test_processes_are_light_and_draw_their_own_numbers(sandbox):
    assert evaluate(sandbox, next(NUMBERS), "'torch' in sys.modules, os.getpgrp() == os.getpid()") == "(False, True)"
    assert len({evaluate(sandbox, next(NUMBERS), "np.random.rand()") for _ in range(3)}) == 3


def test_no_episode_waits_for_another(sandbox, tmp_path):
    def meet(episode):
        return evaluate(sandbox, episode, f"meet('{tmp_path}', '{episode}', 8)")

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(meet, itertools.islice(NUMBERS, 8))) == ["met"] * 8


@pytest.mark.parametrize(
    ("text", "kind", "last_line"),
    [
        ("1 / 0", "exception", "ZeroDivisionError: division by zero"),
        ("sys.exit(3)", "exception", "SystemExit: it called sys.exit(3)"),
        ("os._exit(3)", "crash", "Its process ended with status 3."),
        ("os.kill(os.getpid(), signal.SIGKILL)", "crash", "Its process was ended by SIGKILL."),
        ("os._exit(4) if os.fork() else time.sleep(600)", "crash", "Its process ended with status 4."),
        ("'x' * 2**21", "invalid", "multi_turn.max_observation_mb=1."),
    ],
)
def test_a_failure_costs_only_its_episode(sandbox, text, kind, last_line):
    bystander = next(NUMBERS)
    evaluate(sandbox, bystander, "0")
    failure = evaluate(sandbox, failed := next(NUMBERS), text)
    assert failure.kind == kind and failure.message.endswith(last_line)
    sandbox.end(failed)
    assert evaluate(sandbox, bystander, "self.turns") == "2"
    assert evaluate(sandbox, next(NUMBERS), "self.turns") == "1"


def test_a_lost_episode_does_not_start_again(sandbox):
    failure = evaluate(sandbox, crashed := next(NUMBERS), "os._exit(1)")
    assert evaluate(sandbox, crashed, "0") == failure
    failure = evaluate(sandbox, unborn := next(NUMBERS), "0", columns={"on_start": "{}['level']"})
    assert failure.message.endswith("KeyError: 'level'") and evaluate(sandbox, unborn, "0") == failure


def test_a_hang_ends_the_process_and_what_it_started(start, evaluator):
    sandbox = start(environment=evaluator, timeout_s=1)
    bystander = evaluate(sandbox, 0, "os.getpid()")
    helper = evaluate(sandbox, 1, "subprocess.Popen(['sleep', '600']).pid")
    failure = evaluate(sandbox, 1, "time.sleep(600)")
    assert failure.kind == "timeout" and "timeout_s=1 " in failure.message
    wait_until(lambda: is_gone(helper))
    assert evaluate(sandbox, 0, "setattr(self, 'on_close', 'time.sleep(600)') or os.getpid()") == bystander
    sandbox.end(0)
    assert is_gone(bystander)


def test_the_death_of_the_server_or_of_an_idle_process_is_survived(start, evaluator):
    with ThreadPoolExecutor(1) as thread:  # The server must outlive the thread that asked for it.
        sandbox = thread.submit(start, environment=evaluator).result()
    idle = evaluate(sandbox, 0, "os.getpid()")
    sandbox.end(0)
    os.kill(int(idle), signal.SIGKILL)
    wait_until(lambda: is_gone(idle))
    server, child = evaluate(sandbox, 1, "os.getppid()"), evaluate(sandbox, 1, "os.getpid()")
    os.kill(int(server), signal.SIGKILL)
    wait_until(lambda: is_gone(child))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(evaluate, sandbox, 2, "self.turns").result() == "1"
    assert evaluate(sandbox, 1, "0").kind == "crash"
    assert evaluate(sandbox, 2, "self.turns") == "2"


def test_closing_ends_calls_that_are_under_way(start, evaluator, tmp_path):
    sandbox = start(environment=evaluator)
    pids = [evaluate(sandbox, 0, text) for text in ("os.getpid()", "os.getppid()")]
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(evaluate, sandbox, 1, f"meet('{tmp_path}', 'here', 2)")
        wait_until((tmp_path / "here").exists)
        sandbox.close()
        assert waiting.result().kind == "crash"
    wait_until(lambda: all(map(is_gone, pids)))
    assert evaluate(sandbox, 2, "0").kind == "crash"
    sandbox.end(0)
    sandbox.close()


def test_what_an_episode_started_ends_with_the_worker(evaluator):
    worker = f"""
import os
from conf.episode_schema import MultiTurnConfig
from tests.support.turns import row_of, turn
from workers.environments.sandbox import Sandbox

sandbox = Sandbox(MultiTurnConfig(environment={evaluator!r}))
pids = "os.getppid(), os.getpid(), subprocess.Popen(['sleep', '600'], stdout=subprocess.DEVNULL).pid"
print(sandbox.step(0, row_of(), turn(pids)).messages[0].parts[0], flush=True)
os._exit(0)
"""
    printed = subprocess.run([sys.executable, "-c", worker], cwd=ROOT, stdout=subprocess.PIPE, timeout=120).stdout
    wait_until(lambda: all(map(is_gone, eval(printed))))


@pytest.mark.parametrize(
    ("code", "message"),
    [("import os; os._exit(5)", "their process ended with status 5"), ("x = (", "Cannot import .*SyntaxError")],
)
def test_code_that_cannot_load_is_refused(start, write, code, message):
    with pytest.raises(ConfigError, match=message):
        start(environment=write("broken.py", code) + ":Game")
