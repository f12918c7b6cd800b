"""How calls overlap, how long they may take, and what a failure says."""

import os

import pytest

from conf.errors import RunFailure
from tests.support.reading import group

KEY = "reward.custom_reward_function"

# Each call waits until WIDTH calls are running, so it passes only if they overlap. It returns the most seen at once.
OVERLAPPING = """
import asyncio, threading
barrier, async_barrier, running = threading.Barrier(WIDTH, timeout=30), asyncio.Barrier(WIDTH), []

def plain(**_):
    running.append(1)
    barrier.wait()
    count = len(running)
    barrier.wait()
    running.pop()
    return count

async def coroutine(**_):
    running.append(1)
    await asyncio.wait_for(async_barrier.wait(), 30)
    count = len(running)
    await async_barrier.wait()
    running.pop()
    return count

def slime(args, sample):
    return plain()

def batched(completions):
    return [plain()] * len(completions)
"""


@pytest.mark.parametrize(
    ("name", "limit", "width"),
    [
        ("plain", None, 1),
        ("plain", 4, 4),
        ("slime", 8, 8),
        ("batched", 2, 2),
        ("coroutine", 2, 2),
        ("coroutine", None, 64),
    ],
)
def test_calls_overlap_up_to_the_limit(pool, reward_file, name, limit, width):
    source = OVERLAPPING.replace("WIDTH", str(width))
    started = pool({**reward_file(source), f"{KEY}.name": name, "reward.max_concurrent": limit})
    assert started.scores(*[group("abcd")] * 32) == [width] * 128


def test_built_in_graders_stay_in_the_main_thread(pool):
    started = pool({"reward.functions": "math", "reward.max_concurrent": 4, "reward.timeout_s": None})
    assert started.scores(group(["\\boxed{\\sqrt{49}}", "\\boxed{8}"])) == [1, 0]


@pytest.mark.parametrize(("limit", "waited_s", "warnings"), [(None, 1.0, 1), (None, 0.5, 0), (1, 1.0, 0)])
def test_a_reward_that_makes_the_step_wait_is_named_once(pool, reward_file, caplog, limit, waited_s, warnings):
    source = "import time\ndef compute_score(**_): return time.sleep(0.6) or 1"
    started = pool({**reward_file(source), "reward.max_concurrent": limit})
    results = started.worker.score([group("a")])
    for _ in range(2):
        started.aggregator.combine(["here"], results, waited_s)
    assert caplog.text.count("set reward.max_concurrent") == warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "def compute_score(completions): return [time.sleep(0.03) or next(calls) for _ in completions]",
        "def compute_score(args, samples): return [time.sleep(0.03) or next(calls) for _ in samples]",
        "lock = asyncio.Lock()\nasync def compute_score(**_):\n"
        "    async with lock: return await asyncio.sleep(0.03) or next(calls)",
    ],
    ids=["batch", "group", "queued"],
)
def test_the_time_limit_is_for_each_response(pool, reward_file, source):
    started = pool({**reward_file(f"import asyncio, time\ncalls = iter(range(99))\n{source}"), "reward.timeout_s": 1.5})
    assert started.scores(group("x" * 64)) == list(range(64))
    assert not any(started.aggregator.take_counts().values())


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("sys.exit(0)", "SystemExit: it called sys.exit(0)"),
        ("os._exit(3)", "Its process ended with status 3."),
        ("os.abort()", "Its process was ended by SIGABRT."),
        ("raise ValueError('no parse\\n  1 +\\n    ^')", "ValueError: no parse 1 + ^"),
        ("raise ValueError('x' * 5_000_000)", f"ValueError: {'x' * 400} [...]"),
        ("eval('1 +')", "SyntaxError: invalid syntax"),
        ("next(iter([]))", "StopIteration"),
        ("return 1e308", "It returned 1e+308. Return a finite number of size up to 1e+15"),
        ("return 10**5000", "Return a finite number"),
    ],
)
def test_a_failure_has_a_true_and_short_message(pool, reward_file, caplog, statement, expected, limit):
    source = (
        f"import os, sys\ndef compute_score(solution_str, **_):\n    if solution_str == 'b': {statement}\n    return 1"
    )
    settings = {"reward.max_concurrent": limit, "reward.timeout_s": 60 if "os." in statement else None}
    assert pool({**reward_file(source), **settings}).scores(group("ab")) == [1, 0]
    message = caplog.messages[0]
    assert expected in message and len(message) < 600 and "\n" not in message


def test_scalars_of_numpy_are_scores(pool, reward_file):
    source = "import numpy\ndef compute_score(**_): return {'score': numpy.array(0.5), 'huge': 1e308}"
    (reward,) = pool(reward_file(source)).rewards(group("a"))
    assert (reward.score, reward.details) == (0.5, {})


@pytest.mark.slow
def test_a_batch_that_always_crashes_is_not_waited_out(pool, reward_file):
    started = pool(reward_file("import os\ndef compute_score(completions): os._exit(1)"))
    with pytest.raises(RunFailure, match="hung or crashed in 16 of 16 calls"):
        started.scores(*[group("x" * 16)] * 100)


@pytest.mark.parametrize(("weights", "left_out"), [("[1,1]", [False, True]), ("[0,1]", [False, False])])
def test_without_a_fallback_a_failure_leaves_the_response_out(pool, reward_file, weights, left_out):
    file = reward_file("def inverse(solution_str, **_): return 1 / int(solution_str)")[f"{KEY}.path"]
    settings = {
        "reward.functions": f"[{file}:inverse,format]",
        "reward.weights": weights,
        "reward.fallback_score": None,
    }
    rewards = pool(settings).rewards(group("10"))
    assert [reward.left_out for reward in rewards] == left_out
    assert rewards[1].parts == {"format": 0} and rewards[1].failed


@pytest.mark.parametrize(
    ("name", "body", "expected"),
    [
        ("accuracy", "0.5", 0.5),
        ("accuracy_reward", "0.5", 0.5),
        ("external_ui_acc", "{'score': 0.5}", 0.5),
        ("accuracy", "{'score': 0.5, 'acc': 1}", 1),
        ("mine", "{'score': 0.5, 'accuracy': 1}", 1),
        ("accent", "0.5", None),
    ],
)
def test_which_of_several_rewards_is_the_accuracy(pool, reward_file, name, body, expected):
    file = reward_file(f"def style(**_): return 0.25\ndef {name}(**_): return {body}")[f"{KEY}.path"]
    (reward,) = pool({"reward.functions": f"[{file}:style,{file}:{name}]", "reward.timeout_s": None}).rewards(
        group("a")
    )
    assert reward.details.get("acc") == expected


def test_a_reward_file_is_imported_only_where_it_scores(train, reward_file, tmp_path):
    source = f"""
import argparse, os
argparse.ArgumentParser().parse_args()
print(os.getpid(), file=open({str(tmp_path / "imports")!r}, "a"), flush=True)
def compute_score(**_): return os.getpid()
"""
    run = train({**reward_file(source), "reward.timeout_s": 60})
    (pid,) = map(int, (tmp_path / "imports").read_text().split())
    assert {line["score"] for line in run.rollouts()} == {pid} != {os.getpid()}
