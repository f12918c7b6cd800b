import functools
import gc
import importlib.util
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
    RAY_worker_niceness="0",  # At Ray's default of 15, its workers get almost no CPU time beside other tests.
)
os.environ.pop("RAY_ADDRESS", None)
pytest.register_assert_rewrite("tests.support")

import torch  # noqa: E402

from tests.support import samples, scores, shortcuts  # noqa: E402, F401
from tests.support.ranks import run_on_forked_ranks  # noqa: E402
from tests.support.reading import Pool, checked_job  # noqa: E402
from tests.support.runs import ACTOR, FSDP, MODEL, ROLLOUT, run_in_process, run_inline  # noqa: E402
from workers import fast_paths  # noqa: E402
from workers.cluster.loopback import prepare_environment  # noqa: E402
from workers.device import gpu_problem  # noqa: E402
from workers.training.fsdp.backend import FSDPBackend  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="train on the GPU, in fp32; several ranks share the one")
    parser.addoption("--npu", action="store_true", help="train on an NPU, in fp32")
    parser.addoption("--ray", action="store_true", help="start Ray for each run of several ranks")


def pytest_configure(config):
    if not config.getoption("gpu") and gpu_problem():  # Or each job with device=auto would be refused.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    if config.getoption("gpu"):
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # cuDNN would otherwise round fp32 to 10 bits.
    if config.getoption("ray"):
        prepare_environment(None)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("backend"):
        if not importlib.util.find_spec(mark.args[0]):
            pytest.skip(f"needs {mark.args[0]}: run under tests/cpu_backends.sh")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each collection walks all of PyTorch and Transformers.


@pytest.fixture(autouse=True)
def unchecked_fast_paths():
    """Makes each test start as a new process does, so that one test's planted fault does not reach the next."""
    fast_paths._causes.clear()


@pytest.fixture(autouse=True)
def usual_algorithms():
    """An inline run with `full_determinism` sets this for the whole process."""
    yield
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def folder_of(family="tiny_qwen3vl"):
        folder = tmp_path_factory.mktemp(family)
        samples.write_checkpoint(folder, family)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def one_step(checkpoint, tmp_path_factory, pytestconfig):
    """The settings of one step on `samples.RECORDS`."""
    on_gpu = {"device": "gpu", "rollout": "native"}
    on_gpu |= {f"{FSDP}.mixed_precision.param_dtype": "fp32", f"{FSDP}.full_determinism": True}
    return {
        **(on_gpu if pytestconfig.getoption("gpu") else {}),
        **({**on_gpu, "device": "npu"} if pytestconfig.getoption("npu") else {}),
        "data.train_files": samples.write_records(tmp_path_factory.mktemp("data") / "train.parquet", samples.RECORDS),
        "data.train_batch_size": 4,
        "data.max_response_length": 8,
        f"{MODEL}.path": checkpoint(),
        f"{ROLLOUT}.n": 3,
        f"{ACTOR}.optim.lr": 1e-3,
        "critic.optim.lr": 1e-3,
        "reward.custom_reward_function.path": scores.__file__,
        "trainer.total_training_steps": 1,
    }


@pytest.fixture
def train(one_step, tmp_path, pytestconfig):
    """Runs `one_step`, with changes, into a new folder or `into` an earlier run's. Inline, unless it needs ranks.

    Rewards run in their worker's process, which saves starting another, unless the test sets `reward.timeout_s`.
    """
    numbers = itertools.count()

    def run(changes=None, status=0, into=None):
        folder = into.folder if into else tmp_path / f"run{next(numbers)}"
        settings = {**one_step, "reward.timeout_s": None, **(changes or {})}
        if "trainer.executor" in settings or not any(
            key.endswith(("nnodes", "per_node", "hybrid_engine")) for key in settings
        ):
            result = run_inline(folder, settings)
        elif pytestconfig.getoption("ray"):
            result = run_in_process(folder, settings, gradients=[])
            result.has_ray_option = True
        else:
            result = run_on_forked_ranks(folder, settings)
        assert result.status == status
        return result

    return run


@pytest.fixture
def backends(monkeypatch):
    """The training backends that inline runs make."""
    made, make = [], FSDPBackend.__init__
    monkeypatch.setattr(FSDPBackend, "__init__", lambda self, *arguments: make(self, *arguments) or made.append(self))
    return made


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
