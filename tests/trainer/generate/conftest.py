import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest

from tests.support import scores
from tests.support.configs import compose_quickly
from tests.support.runs import as_arguments, read_lines
from trainer.generate.__main__ import main


@dataclass
class Output:
    file: Path
    printed: str

    @property
    def rows(self):
        return read_lines(self.file) if self.file.suffix == ".jsonl" else pq.read_table(self.file).to_pylist()

    @property
    def folder(self):
        return Path(f"{self.file}.generation")

    @property
    def metrics(self):
        return json.loads((self.folder / "metrics.json").read_text())


@pytest.fixture(scope="session")
def settings(one_step):
    """`one_step`, with a reward that finds half of all responses right."""
    reward = {"reward.custom_reward_function.path": scores.__file__, "reward.custom_reward_function.name": "half_right"}
    return {"device": "cpu", **one_step, **reward, "trainer.executor": "inline", "reward.timeout_s": None}


@pytest.fixture
def generate(settings, tmp_path, capsys):
    """Runs the command with changes to `settings`, into a new file or `into` a given one."""
    numbers = itertools.count()

    def run(changes=None, into=None, status=0):
        file = tmp_path / (into or f"out{next(numbers)}.parquet")
        capsys.readouterr()
        with mock.patch("trainer.generate.__main__.compose_runs", compose_quickly):
            result = main(as_arguments({**settings, "data.output_path": file, **(changes or {})}))
        printed = "".join(capsys.readouterr())
        assert result == status, printed
        assert status != 2 or "Traceback" not in printed
        return Output(file, printed)

    return run
