"""Real Ray. Each start costs half a minute, so each test checks several things."""

import ipaddress
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.comparison import assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, Run, as_arguments, command
from tests.support.samples import RECORDS
from workers.cluster.loopback import bootstrap_home

pytestmark = pytest.mark.slow


def workers_of(folder):
    return json.loads((folder / "manifest.json").read_text())["workers"]


def assert_all_ended(workers):
    alive = [psutil.Process(worker["pid"]) for worker in workers if psutil.pid_exists(worker["pid"])]
    _, left = psutil.wait_procs(alive, timeout=30)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_smoke_run_stays_on_loopback(tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=connect,bind,listen,sendto,sendmsg,sendmmsg"
    result = command("recipe=smoke", prefix=["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", trace], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = re.findall(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"', trace.read_text())
    addresses = {ipaddress.ip_address((v4 or v6).removeprefix("::ffff:")) for v4, v6 in found}
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []
    folder = tmp_path / "checkpoints/lookonce/smoke"
    assert [record["training/global_step"] for record in Run(folder).metrics] == [0, 1, 2]
    assert_all_ended(workers_of(folder))


def test_a_sweep_equals_the_oracle_and_outlives_a_failed_run(one_step, checkpoint, tmp_path):
    (tmp_path / "broken.py").write_text("def compute_score(**row):\n    raise KeyError('no such column')")
    key = "reward.custom_reward_function.path"
    settings = {
        **one_step,
        key: f"{tmp_path}/broken.py,{one_step[key]}",
        f"{ACTOR}.use_kl_loss": True,
        "algorithm": "ppo",
        "device": "cpu",
        "reward.num_workers": 3,
        "ray_kwargs.ray_init.num_cpus": 1,
        "trainer.total_training_steps": 2,
        "trainer.default_local_dir": tmp_path,
        "trainer.rollout_data_dir": tmp_path / "dumps",
    }
    result = command("-m", *as_arguments(settings), env={k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"})
    assert result.returncode == 1
    assert "The reward compute_score failed on 12 of 12" in result.stderr
    assert "KeyError: 'no such column'" in result.stderr
    assert_all_ended(workers_of(tmp_path / "0"))

    (tmp_path / "dumps" / "1").rename(tmp_path / "1" / "rollouts")
    assert_run_equals_oracle(
        Run(tmp_path / "1"), Oracle(checkpoint(), RECORDS, Settings(kl_coef=0.001, estimator="gae"))
    )
    pids = {(worker["role"], worker["rank"]): worker["pid"] for worker in workers_of(tmp_path / "1")}
    assert pids["actor", 0] == pids["rollout", 0] == pids["ref", 0] == pids["critic", 0]
    assert len(set(pids.values())) == 1 + 3
    assert json.loads((tmp_path / "1" / "manifest.json").read_text())["hardware"]["devices"] == ["CPU, 1 threads"]


@pytest.fixture(scope="module")
def cluster():
    """A `ray start` head on loopback: the arguments and environment with which to join it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    start = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", f"--port={port}"]
    start += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats", "--num-gpus=0"]
    with bootstrap_home() as home, (home / "log").open("w") as log:
        head = psutil.Popen(start, env={**environment, "HOME": str(home)}, stdout=log, stderr=subprocess.STDOUT)
        try:
            deadline = time.monotonic() + 180
            while "Ray runtime started" not in (home / "log").read_text():
                assert head.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
                time.sleep(0.5)
            yield f"ray_kwargs.ray_init.address=127.0.0.1:{port}", environment, head
        finally:
            members = [head, *head.children(recursive=True)]
            head.terminate()
            for process in psutil.wait_procs(members, timeout=30)[1]:
                process.kill()


def test_joining_a_cluster_with_relative_paths(cluster, one_step, tmp_path):
    address, environment, head = cluster
    (tmp_path / "reward.py").write_text("def compute_score(**row): return 0.5")
    (tmp_path / "loss.py").write_text("def seven(inputs, config): return 7 + 0 * inputs.log_probs")
    settings = {**one_step, "reward.custom_reward_function.path": "reward.py", "trainer.default_local_dir": "run"}
    settings[f"{ACTOR}.policy_loss.loss_mode"] = "loss.py:seven"
    result = command(address, "device=cpu", *as_arguments(settings), env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert Run(tmp_path / "run").metrics[0]["critic/score/mean"] == 0.5
    assert Run(tmp_path / "run").metrics[0]["actor/pg_loss"] == pytest.approx(7)
    assert (tmp_path / "run/final/model.safetensors").exists()
    assert_all_ended(workers_of(tmp_path / "run"))
    assert head.poll() is None


def test_a_worker_that_dies_is_named(cluster, one_step, tmp_path):
    address, environment, _ = cluster
    (tmp_path / "reward.py").write_text("import os\ndef compute_score(**row): os._exit(3)")
    settings = {**one_step, "reward.custom_reward_function.path": "reward.py", "reward.timeout_s": None}
    result = command(address, "device=cpu", *as_arguments(settings), env=environment, cwd=tmp_path)
    assert result.returncode == 1
    assert "reward rank 0 died" in result.stderr


def test_a_workers_exception_is_named(cluster, one_step, tmp_path):
    address, environment, _ = cluster
    (tmp_path / "loss.py").write_text("def broken(inputs, config): raise KeyError('no such thing')")
    arguments = as_arguments({**one_step, f"{ACTOR}.policy_loss.loss_mode": "loss.py:broken"})
    result = command(address, "device=cpu", *arguments, env=environment, cwd=tmp_path)
    assert result.returncode == 1
    assert "actor rank 0 raised in update" in result.stderr
    assert "KeyError: 'no such thing'" in result.stderr


def test_a_cluster_without_the_device_is_refused(cluster, one_step, tmp_path):
    address, environment, _ = cluster
    result = command(address, "device=gpu", *as_arguments(one_step), env=environment, cwd=tmp_path)
    assert result.returncode == 2
    assert "'GPU': 0" in result.stderr
    result = command(
        address, "device=cpu", "reward.num_gpus=0.5", *as_arguments(one_step), env=environment, cwd=tmp_path
    )
    assert result.returncode == 2
    assert "2 reward workers need 1 GPUs" in result.stderr


def test_rewards_that_hang_or_crash_cost_one_response_and_leave_no_process(cluster, one_step, tmp_path):
    address, environment, _ = cluster
    (tmp_path / "reward.py").write_text(
        """
import os, pathlib, time
HERE = pathlib.Path(__file__).parent
(HERE / f"{os.getpid()}.pid").touch()

def compute_score(**row):
    for name, accident in (("crash", os.abort), ("hang", lambda: time.sleep(1e6))):
        try:
            (HERE / name).mkdir()
        except FileExistsError:
            continue
        accident()
    return 1
"""
    )
    settings = {**one_step, "reward.custom_reward_function.path": "reward.py", "reward.timeout_s": 5}
    result = command(
        address, "device=cpu", "trainer.default_local_dir=run", *as_arguments(settings), env=environment, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    (record,) = Run(tmp_path / "run").metrics
    assert (record["rewards/failures/crash"], record["rewards/failures/timeout"]) == (1, 1)
    assert record["critic/score/mean"] == pytest.approx(10 / 12)
    assert_all_ended([{"pid": int(file.stem)} for file in tmp_path.glob("*.pid")])
