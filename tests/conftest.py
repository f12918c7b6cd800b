import functools
import itertools
import os
import tempfile

import pytest

# Before the libraries that read them are imported. Subprocesses inherit them.
_SCRATCH = tempfile.TemporaryDirectory(prefix="lookonce-tests-")
os.environ.update(
    LOOKONCE_CACHE=f"{_SCRATCH.name}/lookonce",
    HF_DATASETS_CACHE=f"{_SCRATCH.name}/datasets",
    HF_HUB_DISABLE_TELEMETRY="1",
)
os.environ.pop("RAY_ADDRESS", None)
pytest.register_assert_rewrite("tests.support")

from tests.support import samples, scores  # noqa: E402
from tests.support.formulas import CLIP_NORM  # noqa: E402
from tests.support.reading import Pool, checked_job  # noqa: E402
from tests.support.runs import ACTOR, MODEL, ROLLOUT, run_inline  # noqa: E402


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def folder_of(family="tiny_qwen3vl"):
        folder = tmp_path_factory.mktemp(family)
        samples.write_checkpoint(folder, family)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def one_step(checkpoint, tmp_path_factory):
    """The settings of one step on `samples.RECORDS`."""
    return {
        "data.train_files": samples.write_records(tmp_path_factory.mktemp("data") / "train.parquet", samples.RECORDS),
        "data.train_batch_size": 4,
        "data.max_response_length": 8,
        f"{MODEL}.path": checkpoint(),
        f"{ROLLOUT}.n": 3,
        f"{ACTOR}.optim.lr": 1e-3,
        f"{ACTOR}.optim.clip_grad": CLIP_NORM,
        "critic.optim.lr": 1e-3,
        "critic.optim.clip_grad": CLIP_NORM,
        "reward.custom_reward_function.path": scores.__file__,
        "trainer.total_training_steps": 1,
    }


@pytest.fixture
def train(one_step, tmp_path):
    """Runs `one_step` inline, with changes, into a new folder."""
    numbers = itertools.count()

    def run(changes=None, status=0):
        result = run_inline(tmp_path / f"run{next(numbers)}", {**one_step, **(changes or {})})
        assert result.status == status
        return result

    return run


@pytest.fixture
def refused(train, capsys):
    """The message with which `one_step`, with changes, is refused."""

    def message(changes):
        capsys.readouterr()
        run = train(changes, status=2)
        assert not (run.folder / "metrics.jsonl").exists()
        text = capsys.readouterr().err
        assert "Traceback" not in text
        return text

    return message


@pytest.fixture
def check(one_step):
    """The checked job of `one_step` on other files."""
    return lambda files, changes=None: checked_job(
        {**one_step, "data.train_files": files, "data.train_batch_size": 1, **(changes or {})}
    )


@pytest.fixture
def pool():
    pools = []

    def start(settings):
        pools.append(Pool(settings))
        return pools[-1]

    yield start
    for started in pools:
        started.worker.close()
