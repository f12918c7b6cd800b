"""The package, installed outside the checkout. Its dependencies come from this environment, to save 5 GB."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.processes import assert_all_ended, needs_strace, staying_on_loopback, workers_of
from tests.support.runs import Run

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def call(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
@needs_strace
def test_the_smoke_run_works_from_an_install_and_stays_on_loopback(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It could lead back to the checkout.
    copy = tmp_path / "copy"
    generated = shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__")

    def left_out(folder, names):
        return generated(folder, names) | ({"checkpoints"} if Path(folder) == ROOT else set())

    shutil.copytree(ROOT, copy, ignore=left_out)
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, copy)
        (requirement,) = tmp_path.glob("lookonce-*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@test.invalid", "commit", "-m", "."],
        ):
            call("git", *words, cwd=copy)
        requirement = f"git+file://{copy}"

    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    shutil.rmtree(copy)
    (site_packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    # A path in a .pth file does not run that folder's own .pth files, so the editable install stays out.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert call(python, "-c", "import trainer; print(trainer.__file__)", cwd=tmp_path).startswith(str(site_packages))

    with staying_on_loopback(tmp_path) as strace:
        call(*strace, python.with_name("lookonce"), "train", "recipe=smoke", cwd=tmp_path, timeout=1500)
    run = Run(tmp_path / "checkpoints/lookonce/smoke")
    assert [record["training/global_step"] for record in run.metrics] == [0, 1, 2]
    assert (run.folder / "final/model.safetensors").exists()
    assert_all_ended(workers_of(run.folder))


def test_the_inline_executor_never_imports_ray(tmp_path):
    program = (
        "import sys; from trainer.main_ppo import main; "
        "status = main(['recipe=smoke', 'trainer.executor=inline']); print(status, 'ray' in sys.modules)"
    )
    assert call(sys.executable, "-c", program, cwd=tmp_path).endswith("0 False\n")
