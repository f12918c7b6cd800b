import fcntl
import os
import shutil
import signal
import subprocess
import sys

import pytest

from conf.errors import ConfigError
from tests.support import samples
from tests.support.runs import MODEL, ROLLOUT, as_arguments
from trainer.generate.work_folder import WorkFolder

KILLING_REWARD = """
import os, signal
from tests.support.scores import half_right as score

def half_right(solution_str, ground_truth, **_):
    if ground_truth == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    return score(solution_str)
"""


@pytest.mark.slow
def test_killed_and_resumed_it_writes_the_file_of_an_unbroken_run(generate, settings, tmp_path):
    records = [samples.record(f"<image>{number}?", [samples.noise(64, 70, number)], str(number)) for number in range(5)]
    (reward := tmp_path / "reward.py").write_text(KILLING_REWARD)
    changes = {"data.train_files": f"{samples.write_records(tmp_path / 'rows.parquet', records)}#10"}
    changes |= {"data.train_batch_size": 2, "reward.custom_reward_function.path": reward}
    arguments = as_arguments({**settings, **changes, "data.output_path": tmp_path / "killed.parquet"})
    killed = subprocess.run([sys.executable, "-m", "trainer.generate", *arguments], env=os.environ | {"KILL_AT": "4"})
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "killed.parquet").exists()

    resumed = generate(changes | {"data.train_batch_size": 4}, into="killed.parquet")
    assert "Resuming after row 4" in resumed.printed
    assert [line.split()[0] for line in resumed.printed.splitlines() if "are saved" in line] == ["8", "10"]
    unbroken = generate(changes)
    assert resumed.file.read_bytes() == unbroken.file.read_bytes()
    assert resumed.metrics == unbroken.metrics
    assert len({str(row["responses"]) for row in unbroken.rows}) == 10  # A repeated row gets new responses.


def test_it_keeps_to_its_own_files_and_settings(generate, settings, tmp_path):
    (tmp_path / "mine.jsonl").write_text("mine")
    (tmp_path / "other.jsonl.generation").mkdir()
    assert "is not what this command wrote" in generate(into="mine.jsonl", status=2).printed
    assert "did not write it" in generate(into="other.jsonl", status=2).printed
    assert "ends in .parquet or .jsonl" in generate(into="a.csv", status=2).printed
    assert (tmp_path / "mine.jsonl").read_text() == "mine"

    model = shutil.copytree(settings[f"{MODEL}.path"], tmp_path / "model")
    job = {f"{MODEL}.path": model}
    first = generate(job, into="a.jsonl")
    written = first.file.read_bytes()
    os.link(first.file, first.folder / ".unfinished")  # As a kill leaves it, just after the output has appeared.
    assert "are saved" not in generate(job, into="a.jsonl").printed
    narrow = job | {"generate.min_pass_rate": 0.5}
    assert "another generate.min_pass_rate" in generate(narrow, into="a.jsonl", status=2).printed
    handle = os.open(first.folder, os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    assert "Another command is writing" in generate(job, into="a.jsonl", status=2).printed
    os.close(handle)
    assert first.file.read_bytes() == written

    rows = first.rows
    first.file.unlink()
    filtered = generate(narrow, into="a.jsonl")
    assert "are saved" not in filtered.printed
    assert [] != filtered.rows == [row for row in rows if row["pass_rate"] >= 0.5] != rows
    filtered.file.write_text("edited")
    assert "is not what this command wrote" in generate(narrow, into="a.jsonl", status=2).printed

    filtered.file.unlink()
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2\3\4")
    refused = generate(job | {f"{ROLLOUT}.top_k": 5, "trainer.seed": 9}, into="a.jsonl", status=2)
    assert f"another {ROLLOUT}.top_k, seed, set of weights." in refused.printed


def test_it_resumes_the_work_of_a_release_that_had_fewer_keys(tmp_path):
    earlier = {f"{ROLLOUT}.top_k": 5}
    with WorkFolder(tmp_path / "a.jsonl") as folder:
        folder.open(earlier, {})
        folder.add(range(2), [])
        folder.open(earlier | {f"{ROLLOUT}.min_p": 0.0, f"{ROLLOUT}.stop": []}, {})
        assert folder.rows_done == 2
        with pytest.raises(ConfigError, match=f"another {ROLLOUT}.min_p. Restore"):
            folder.open(earlier | {f"{ROLLOUT}.min_p": 0.1, f"{ROLLOUT}.stop": []}, {})


def test_a_file_that_appears_during_the_run_is_not_replaced(generate, tmp_path):
    code = f"def half_right(**_):\n    open({str(tmp_path / 'a.jsonl')!r}, 'w').write('mine')\n    return 1\n"
    (reward := tmp_path / "reward.py").write_text(code)
    output = generate({"reward.custom_reward_function.path": reward}, into="a.jsonl", status=2)
    assert "has appeared meanwhile" in output.printed
    assert output.file.read_text() == "mine"


def test_training_refuses_the_keys_of_generation(refused):
    assert "trainer.generate" in refused({"generate.max_pass_rate": 0.5})
