import pytest

from tests.support.samples import record, write_records

KEY = "reward.custom_reward_function"


@pytest.fixture
def reward_file(tmp_path):
    def write(source, name="my reward.py"):
        (tmp_path / name).write_text(source)
        return {f"{KEY}.path": tmp_path / name}

    return write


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
    ],
)
def test_a_bad_file_is_refused(refused, reward_file, source, expected):
    assert expected in refused(reward_file(source))


def test_no_file(refused):
    assert "There is no file /no/such.py" in refused({f"{KEY}.path": "/no/such.py"})


@pytest.mark.parametrize(
    ("body", "expected"),
    [("1 / 0", "ZeroDivisionError"), ("float('nan')", "returned nan"), ("{'acc': 1}", "under 'score'"), ("'1'", "'1'")],
)
def test_a_failing_reward_names_role_rank_and_row(train, reward_file, capsys, body, expected):
    train({**reward_file(f"def compute_score(**row): return {body}"), "data.shuffle": False}, status=1)
    message = capsys.readouterr().err
    for part in ("reward rank 0", expected, "train.parquet, row 0"):
        assert part in message
