import shlex

import pytest

from conf.errors import ConfigError, RunFailure
from tests.support.reading import group
from tests.support.runs import code_blocks
from tests.support.samples import record, write_records

KEY = "reward.custom_reward_function"


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_verls_convention(train, reward_file, tmp_path, kind):
    reward_file("BONUS = 100", name="neighbour.py")
    source = f"""
from neighbour import BONUS
{kind} judge(data_source, solution_str, ground_truth, extra_info, scale):
    extra_info["index"] += 1
    score = scale * int(ground_truth) + extra_info["index"] + BONUS
    return {{"score": score, "long": len(solution_str) >= 0, "pred": "x"}}
"""
    data = write_records(tmp_path / "rows.parquet", [record("Hi", answer=str(answer)) for answer in range(4)])
    run = train(
        {
            **reward_file(source),
            "custom_reward_function.name": "judge",
            f"+{KEY}.reward_kwargs.scale": 10,
            "data.train_files": data,
        }
    )
    assert {line["row"]: line["score"] for line in run.rollouts()} == {0: 101, 1: 111, 2: 121, 3: 131}
    assert run.metrics[0]["rewards/long/mean"] == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def compute_scores(**row): return 1", "no function compute_score. Did you mean compute_scores?"),
        ("def compute_score(response): return 1", "must take the keywords data_source, solution_str"),
        ("\nimport not_installed", "line 2: ModuleNotFoundError"),
        ("def compute_score(:", "SyntaxError"),
        ("from mathruler.grader import grade_answer", "Install mathruler"),
        ("import sys\nsys.exit()", "line 2: SystemExit: it called sys.exit(None)"),
        ("raise SystemExit('no data')", "sys.exit('no data')"),
        (
            "class compute_score:\n    def __init__(self): exit(0)",
            "Cannot construct the reward compute_score: SystemExit",
        ),
    ],
)
def test_a_bad_file_is_refused(refused, reward_file, source, expected):
    assert expected in refused(reward_file(source))


def test_no_file(refused):
    assert "There is no file /no/such.py" in refused({f"{KEY}.path": "/no/such.py"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected"),
    [("1 / 0", "ZeroDivisionError"), ("float('nan')", "returned nan"), ("{'acc': 1}", "under 'score'"), ("'1'", "'1'")],
)
def test_a_reward_that_always_fails_ends_the_run(train, reward_file, capsys, body, expected):
    train({**reward_file(f"def compute_score(**row): return {body}"), "data.shuffle": False}, status=1)
    message = capsys.readouterr().err
    for part in ("compute_score failed on 12 of 12", expected, "train.parquet, row 0"):
        assert part in message


def test_weights_routes_and_none(pool, tmp_path, caplog):
    (tmp_path / "mine.py").write_text("def short(solution_str, limit, **_): return len(solution_str) < limit or None")
    started = pool(
        {
            "reward.functions": f"[multiple_choice,boxed_format,{tmp_path}/mine.py:short]",
            "reward.weights": "[2,0.5,-1]",
            "reward.routes.multiple_choice.data_source": "[quiz,exam]",
            "reward.routes.boxed_format.level": 2,
            "reward.kwargs.short.limit": 2,
        }
    )
    rewards = started.rewards(
        group(["\\boxed{B}", "B"], "B", "quiz", level=2), group(["\\boxed{B}", "B"], "B", level=1)
    )
    assert [reward.score for reward in rewards] == [2.5, 1, 0, -1]
    assert [len(reward.parts) for reward in rewards] == [2, 3, 0, 1]
    assert started.aggregator.take_counts()["rewards/unscored"] == 1
    assert "No reward applies to 1 responses" in caplog.text


def test_each_reward_has_its_own_metrics(train, one_step):
    file = one_step[f"{KEY}.path"]
    settings = {f"{KEY}.path": None, "reward.functions": f"[{file}:compute_score,format]", "reward.weights": "[3,1]"}
    (record,) = train(settings).metrics
    assert record["critic/score/mean"] == pytest.approx(3 * record["rewards/compute_score/mean"])
    assert record["rewards/format/mean"] == 0 < record["rewards/compute_score/std"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"reward.functions": "maths"}, "Did you mean math"),
        ({"reward.functions": "[math,math]"}, "share a name"),
        ({"reward.weights": "[1,2]"}, "2 values for 1 functions"),
        ({"reward.routes.math.task": "x"}, "names no reward"),
        ({"reward": "math", f"{KEY}.path": "mine.py"}, "cannot be added to others"),
    ],
)
def test_refusals(pool, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        pool(settings)


ACCIDENTS = """
import asyncio, os
from workers.reward.builtin.maths import correct

def one(solution_str, ground_truth, **_):
    if solution_str == "hang":
        sum(range(10**18))  # Native code, which no signal handler interrupts.
    if solution_str == "crash":
        os.abort()
    if solution_str == "raise":
        raise KeyError("no such column")
    return float("nan") if solution_str == "nan" else correct(solution_str, ground_truth)

async def concurrent(**row):
    await asyncio.sleep(0)
    return float(row["solution_str"] == "7") if row["solution_str"].isdigit() else one(**row)

def batched(completions, solution):
    return [float(text == "7") if text.isdigit() else one(text, answer) for text, answer in zip(completions, solution)]
"""


def test_each_accident_costs_only_its_own_response(pool, reward_file):
    """A reward that raises, hangs or crashes must not stop the run or spoil other scores."""
    started = pool(
        {**reward_file(ACCIDENTS), f"{KEY}.name": "one", "reward.timeout_s": 10, "reward.fallback_score": -1}
    )
    assert started.scores(group(["\\boxed{9^{9^{9^9}}}", "raise", "nan", "\\boxed{7}"])) == [-1, -1, -1, 1]
    assert started.failures() == {"timeout": 1, "exception": 1, "invalid": 1}
    assert started.scores(group(["\\boxed{7}", "crash", "\\boxed{8}", "\\boxed{7}"])) == [1, -1, 0, 1]
    assert started.failures() == {"crash": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["concurrent", "batched"])
def test_an_accident_in_a_batch_is_traced_to_its_response(pool, reward_file, name, caplog):
    light = ACCIDENTS.replace("from workers.reward.builtin.maths import correct", "")
    started = pool({**reward_file(light), f"{KEY}.name": name, "reward.timeout_s": 1})
    assert started.scores(group(["7", "hang", "7", "8"]), group(["crash", "7", "raise", "7"])) == [
        1,
        0,
        1,
        0,
        0,
        1,
        0,
        1,
    ]
    counts = started.aggregator.take_counts()
    assert [counts[f"rewards/failures/{kind}"] for kind in ("timeout", "crash", "exception")] == [1, 1, 1]
    assert counts["rewards/retries"] == counts[f"rewards/{name}/retries"] >= 7
    assert f"The reward {name} was called again" in caplog.text


def test_failing_on_most_responses_ends_the_run_with_the_traceback(pool, reward_file):
    started = pool(reward_file("def compute_score(solution_str, **_):\n    return 1 / int(solution_str)"))
    assert started.scores(group("0011")) == [0, 0, 1, 1]
    with pytest.raises(RunFailure, match=r"(?s)failed on 11 of 16.*line 2, in compute_score.*ZeroDivisionError"):
        started.scores(group("000100010001"))


def test_a_reward_that_keeps_crashing_is_not_waited_out(pool, reward_file):
    started = pool(reward_file("import os\ndef compute_score(**_): os._exit(1)"))
    with pytest.raises(RunFailure, match="hung or crashed in 16 of 16 calls"):
        started.scores(group("x" * 5000))


SLIME = """
from slime.utils.types import Sample

async def single(args, sample: Sample, **kwargs):
    assert (sample.prompt, sample.label, sample.status) == ("Question", "7", Sample.Status.COMPLETED)
    assert sample.tokens == [1, 2] + [5] * sample.response_length and args.rollout_max_response_len == 512
    return {"mine": sample.metadata["bonus"] + len(sample.response)}

async def whole_group(args, samples, **kwargs):
    return [len(samples)] * len(samples)
"""


def test_slimes_convention(pool, reward_file):
    file = reward_file(SLIME)[f"{KEY}.path"]
    started = pool(
        {"reward.functions": f"[{file}:single,{file}:whole_group]", "reward.kwargs.single.reward_key": "mine"}
    )
    rewards = started.rewards(group(["a", "bb"], metadata={"bonus": 100}), group(["c"], metadata={"bonus": 0}))
    assert [list(reward.parts.values()) for reward in rewards] == [[106, 2], [107, 2], [6, 1]]


PLUGIN = """
from typing import List, Optional, Union
from swift.llm import PtEngine, RequestConfig, Template, to_device
from swift.llm.infer.protocol import ChatCompletionResponse
from swift.plugin import ORM, orms, rm_plugins
from swift.plugin.context_manager import ContextManager, context_managers
from swift.plugin.env import Env, envs
from swift.plugin.multi_turn import MultiTurnScheduler, multi_turns
from swift.plugin.rm_plugin import DefaultRMPlugin
from swift.utils import get_logger

logger = get_logger()

class Scheduler(MultiTurnScheduler):
    def step(self, reply: Optional[ChatCompletionResponse], template: Union[Template, List[Template]] | None): ...

class Game(Env): ...
class Judge(DefaultRMPlugin): ...
multi_turns["scheduler"], envs["game"] = Scheduler, Game
rm_plugins["judge"], context_managers["plain"] = Judge, ContextManager

class Counting(ORM):
    def __init__(self, max_completion_length, bonus=0):
        self.calls, self.bonus = 0, bonus + max_completion_length

    def __call__(self, completions, solution, task, elsewhere, **kwargs):
        logger.warning_once("scoring")
        assert kwargs["rare"] == [None] * len(completions)
        assert kwargs["trainer_state"].global_step == 3 and elsewhere == [None] * len(completions)
        assert [chat[-1]["content"] for chat in kwargs["messages"]] == completions
        self.calls += 1
        rows = zip(completions, solution, task)
        return [name and self.bonus + self.calls + (text == answer) for text, answer, name in rows]

class Newer(ORM):
    async def __call__(self, completions):
        return [self.args.num_generations] * len(completions)

class NeedsAnEngine(ORM):
    def __init__(self):
        self.engine = PtEngine("judge")

orms.update(external_counting=Counting, external_newer=Newer, external_engine=NeedsAnEngine)
"""


def test_an_ms_swift_plugin(pool, reward_file):
    plugin = {"reward.plugins": reward_file(PLUGIN)[f"{KEY}.path"]}
    started = pool(
        {
            **plugin,
            "reward.functions": "[external_counting,external_newer]",
            "reward.kwargs.external_counting.bonus": 88,
        }
    )
    assert started.scores(group(["7", "8"], task="sum"), group(["7"])) == [607, 606, 5]
    assert started.scores(group(["8"], task="sum")) == [607]  # The same instance, in its second call.
    with pytest.raises(ConfigError, match="unexpected keyword argument 'bonsu'"):
        pool({**plugin, "reward.functions": "external_counting", "reward.kwargs.external_counting.bonsu": 1})
    with pytest.raises(ConfigError, match=r"swift\.llm\.PtEngine is not available"):
        pool({**plugin, "reward.functions": "external_engine"})


def test_the_example_in_the_docs(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(code_blocks("rewards.md", "python")[0])
    words = shlex.split(code_blocks("rewards.md", "bash")[0].replace("\\\n", ""))
    (record,) = train(
        {f"{KEY}.path": None, **dict(word.split("=", 1) for word in words if word.startswith("reward."))}
    ).metrics
    assert record["critic/score/mean"] == pytest.approx(0.1 * record["rewards/brevity/mean"])
    assert record["rewards/brevity/mean"] > 0


def test_a_healthy_group_keeps_its_ranking_and_its_own_solution_column(pool, reward_file):
    source = """
def compute_score(completions, solution, ground_truth):
    assert (solution[0], ground_truth[0]) == ("working", "7")
    return [int(text) / max(map(int, completions)) for text in completions]
"""
    scores = pool(reward_file(source)).scores(group("124", solution="working"), group("1x", solution="working"))
    assert scores == [0.25, 0.5, 1, 1, 0]


def test_a_failure_zeroes_only_its_own_rewards_numbers(pool, reward_file):
    file = reward_file("def inverse(solution_str, **_): return {'score': 1 / int(solution_str), 'parsed': 1}")[
        f"{KEY}.path"
    ]
    started = pool(
        {"reward.functions": f"[{file}:inverse,multiple_choice]", "reward.routes.multiple_choice.data_source": "quiz"}
    )
    rewards = started.rewards(group("0"), group("1", "1", "quiz"))
    assert [reward.details for reward in rewards] == [{"parsed": 0}, {"parsed": 1, "acc": 1}]


def test_a_route_by_a_column_that_no_row_has(refused):
    assert "no row has the column" in refused({"reward.routes.compute_score.task": "x"})


@pytest.mark.parametrize(("changes", "expected"), [({}, 0), ({"reward.shared_gpu_memory_gb": 2}, 3)], ids=str)
def test_rewards_see_a_device_only_on_purpose(pool, reward_file, monkeypatch, changes, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    source = "import os\ndef compute_score(**row): return len(os.environ['CUDA_VISIBLE_DEVICES'])"
    assert pool({**reward_file(source), **changes}).scores(group(["a"])) == [expected]
