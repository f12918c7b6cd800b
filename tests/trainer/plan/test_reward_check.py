"""What the plan does with a user's reward file, and with a judge."""

import os

import pytest

from tests.support.judge_server import JudgeServer
from tests.support.plans import NO_DATA

KEY = "reward.custom_reward_function.path"


@pytest.mark.parametrize(
    ("source", "expected"),
    [("raise SystemExit", "it called sys.exit"), ("def compute_score(text): ...", "cannot be called as a reward")],
)
def test_a_reward_file_is_checked_even_without_rows(plan, tmp_path, source, expected):
    (tmp_path / "mine.py").write_text(source)
    result = plan({**NO_DATA, KEY: tmp_path / "mine.py"})
    assert result.status == 2 and expected in result.err


def test_the_driver_does_not_import_a_reward_that_has_no_time_limit(plan, one_step, tmp_path):
    (tmp_path / "mine.py").write_text(f"import os\nassert os.getpid() != {os.getpid()}\ncompute_score = lambda **_: 1")
    assert plan({**one_step, KEY: tmp_path / "mine.py", "reward.timeout_s": None}).status == 0


def test_a_judge_is_asked_a_few_times_and_one_without_verdicts_is_refused(plan, one_step):
    server = JudgeServer(lambda _: "Banana.")
    try:
        result = plan({**one_step, KEY: None, "reward.functions": "judge", "reward.kwargs.judge.base_url": server.url})
    finally:
        server.close()
    assert result.status == 2 and "gave no verdict in a reply that ends 'Banana.'" in result.err
    assert 1 <= len(server.bodies) <= 6
