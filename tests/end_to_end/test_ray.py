"""Real Ray. Each start costs half a minute, so each test checks several things."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import scores
from tests.support.comparison import assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.megatron_runs import with_gradients
from tests.support.oracle import Oracle
from tests.support.processes import assert_all_ended, needs_strace, staying_on_loopback, workers_of
from tests.support.ranks import forked_command
from tests.support.runs import ACTOR, FSDP, RANKS, ROLLOUT, SEQUENCE, Run, as_arguments, command, read_lines
from tests.support.samples import RECORDS

pytestmark = pytest.mark.slow
on_the_cluster = pytest.mark.xdist_group("cluster")  # One process runs these, so that one cluster serves them all.
ONE_REWARD_WORKER = {"reward.num_workers": 1}  # Each takes seconds to start.


@pytest.mark.exhaustive
@needs_strace
def test_the_smoke_run_on_two_ranks_stays_on_loopback(tmp_path):
    with staying_on_loopback(tmp_path) as strace:
        result = command("recipe=smoke", f"{RANKS}=2", prefix=strace, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    folder = tmp_path / "checkpoints/lookonce/smoke"
    assert [record["training/global_step"] for record in Run(folder).metrics] == [0, 1, 2]
    assert_all_ended(workers_of(folder))


# As `data.prepare`, it runs in the driver at the start of each run.
NOTING_THE_DRIVER = """
import json, os, psutil, ray

def note():
    children = [child.cmdline() for child in psutil.Process().children(True) if child.status() != psutil.STATUS_ZOMBIE]
    variables = {name: value for name, value in os.environ.items() if name.startswith(("RAY_", "HOME"))}
    with open(os.path.join(os.path.dirname(__file__), "driver.jsonl"), "a") as file:
        print(json.dumps({"children": children, "connected": ray.is_initialized(), **variables}), file=file)
"""


def test_a_sweep_equals_the_oracle_and_keeps_nothing_of_a_failed_run(one_step, checkpoint, tmp_path):
    (tmp_path / "noting.py").write_text(NOTING_THE_DRIVER)
    (tmp_path / "broken.py").write_text("def compute_score(**row):\n    raise KeyError('no such column')")
    key = "reward.custom_reward_function.path"
    settings = {
        **one_step,
        key: f"{tmp_path}/broken.py,{one_step[key]}",
        f"{ACTOR}.use_kl_loss": True,
        "algorithm": "ppo",
        "data.prepare.path": tmp_path / "noting.py",
        "data.prepare.name": "note",
        "device": "cpu",
        "reward.num_workers": 3,
        "ray_kwargs.ray_init.num_cpus": 1,
        "trainer.total_training_steps": 2,
        "trainer.save_freq": 1,
        "trainer.default_local_dir": tmp_path,
        "trainer.rollout_data_dir": tmp_path / "dumps",
    }
    result = command("-m", *as_arguments(settings), env={k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"})
    assert result.returncode == 1
    assert "The reward compute_score failed on 12 of 12" in result.stderr
    assert "KeyError: 'no such column'" in result.stderr
    assert_all_ended(workers_of(tmp_path / "0"))
    fresh, after_a_run = read_lines(tmp_path / "driver.jsonl")
    assert after_a_run == fresh
    assert (fresh["children"], fresh["connected"]) == ([], False)
    assert [line.split()[:3] for line in result.stdout.splitlines()[-2:]] == [["0", "failed", "-"], ["1", "done", "2"]]

    (tmp_path / "dumps" / "1").rename(tmp_path / "1" / "rollouts")
    oracle = Oracle(checkpoint(), RECORDS, Settings(kl_coef=0.001, estimator="gae"))
    assert_run_equals_oracle(with_gradients(Run(tmp_path / "1")), oracle)
    pids = {(worker["role"], worker["rank"]): worker["pid"] for worker in workers_of(tmp_path / "1")}
    assert pids["actor", 0] == pids["rollout", 0] == pids["ref", 0] == pids["critic", 0]
    assert len(set(pids.values())) == 1 + 3
    assert json.loads((tmp_path / "1" / "manifest.json").read_text())["hardware"]["devices"] == ["CPU, 1 threads"]


@pytest.mark.parametrize(
    "layout",
    [
        {RANKS: 1, SEQUENCE: 2},
        pytest.param({RANKS: 2, SEQUENCE: 2, f"{FSDP}.fsdp_size": 2}, marks=pytest.mark.exhaustive),
        pytest.param(
            {RANKS: 1, "actor_rollout_ref.hybrid_engine": False, f"{ROLLOUT}.nnodes": 2}, marks=pytest.mark.exhaustive
        ),
    ],
    ids=["colocated", "hybrid_sharding", "separate"],
)
@on_the_cluster
def test_two_nodes(cluster, one_step, checkpoint, tmp_path, layout):
    """The loss, which runs in each rank, notes where it is and what its environment holds."""
    address, environment, keeper = cluster
    (tmp_path / "loss.py").write_text(
        f"""
import json, os, ray
from trainer.algorithms.losses import find_policy_loss

def noting(inputs, config):
    with open(f"{tmp_path}/{{os.getpid()}}.json", "w") as file:
        json.dump([os.environ["GREETING"], ray.get_runtime_context().get_node_id()], file)
    return find_policy_loss("vanilla")(inputs, config)
"""
    )
    settings = {**one_step, **layout, "trainer.nnodes": 2, "trainer.total_training_steps": 2, "trainer.save_freq": 1}
    settings |= {"trainer.default_local_dir": "run", "trainer.rollout_data_dir": "run/rollouts"}
    settings |= {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.policy_loss.loss_mode": "loss.py:noting"}
    settings |= {"reward.custom_reward_function.path": os.path.relpath(scores.__file__, tmp_path)}
    settings |= {f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 1, **ONE_REWARD_WORKER}
    greeting = "+ray_kwargs.ray_init.runtime_env.env_vars.GREETING=1"
    result = forked_command(address, "device=cpu", greeting, *as_arguments(settings), env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    oracle = Oracle(checkpoint(), RECORDS, Settings(kl_coef=0.001))
    assert_run_equals_oracle(with_gradients(Run(tmp_path / "run")), oracle)

    workers = workers_of(tmp_path / "run")
    actors, engines = ([own["pid"] for own in workers if own["role"] == role] for role in ("actor", "rollout"))
    assert len(set(actors)) == len(engines) == 2 * layout[RANKS]
    assert engines == actors if SEQUENCE in layout else set(engines).isdisjoint(actors)
    notes = [json.loads((tmp_path / f"{pid}.json").read_text()) for pid in actors]
    assert {greeting for greeting, _ in notes} == {"1"}
    nodes = [node for _, node in notes]
    assert nodes[0] != nodes[-1]
    assert nodes == [nodes[0]] * layout[RANKS] + [nodes[-1]] * layout[RANKS]
    assert_all_ended(workers)
    assert keeper.poll() is None


@on_the_cluster
def test_a_worker_that_dies_is_named(cluster, one_step, tmp_path):
    address, environment, _ = cluster
    (tmp_path / "reward.py").write_text("import os\ndef compute_score(**row): os._exit(3)")
    settings = {**one_step, "reward.custom_reward_function.path": "reward.py", "reward.timeout_s": None}
    result = forked_command(address, "device=cpu", *as_arguments(settings), env=environment, cwd=tmp_path)
    assert result.returncode == 1
    assert re.search(r"Failed: reward rank \d died", result.stderr)  # Whichever got the first finished group.


@pytest.mark.parametrize(
    ("accident", "expected"),
    [
        ("raise KeyError('no such thing')", "raised in update.*KeyError: 'no such thing'"),
        pytest.param("os._exit(3)", "died", marks=pytest.mark.exhaustive),  # In CI, the test above has a death.
    ],
    ids=["raises", "dies"],
)
@on_the_cluster
def test_a_failed_rank_is_named_while_the_other_waits_for_it(cluster, one_step, tmp_path, accident, expected):
    address, environment, _ = cluster
    (tmp_path / "loss.py").write_text(
        f"import os, torch\ndef broken(inputs, config):\n  if torch.distributed.get_rank(): {accident}\n"
        "  return inputs.log_probs"
    )
    arguments = as_arguments(
        {**one_step, **ONE_REWARD_WORKER, RANKS: 2, f"{ACTOR}.policy_loss.loss_mode": "loss.py:broken"}
    )
    result = forked_command(address, "device=cpu", *arguments, env=environment, cwd=tmp_path)
    assert result.returncode == 1
    assert re.search(f"Failed: actor rank 1 {expected}", result.stderr, re.DOTALL)
    assert_all_ended(workers_of(tmp_path / "checkpoints/lookonce/default"))


@on_the_cluster
def test_what_the_cluster_lacks_is_refused(cluster, one_step, tmp_path):
    address, environment, _ = cluster
    cases = {
        f"device=npu {RANKS}=4": "1 x 4 for the actor. The cluster has 2 nodes with 2, 2 NPU",
        "device=cpu trainer.nnodes=3": "The cluster has 2 nodes.",
        "device=cpu reward.num_gpus=3": "2 reward workers need 6 GPUs",
        "device=cpu ray_kwargs.ray_init.runtime_env.env_var.A=1": "Did you mean env_vars?",
        "device=cpu ray_kwargs.ray_init.object_store_memory=100000000": "has its own object store",
        f"device=npu {RANKS}=1": "PyTorch finds no NPU on",
    }
    for arguments, expected in cases.items():
        result = forked_command(address, *as_arguments(one_step), *arguments.split(), env=environment, cwd=tmp_path)
        assert result.returncode == 2 and expected in result.stderr, arguments
    assert not (tmp_path / "checkpoints").exists()


PLACING = """
import json, os, sys, ray
from conf.errors import ConfigError
from conf.schema import RayInitConfig
from workers.cluster import ray_executor
from workers.cluster.group import PoolShape, WorkerGroup

class Witness:
    def __init__(self, host):
        self.seen = [ray.get_runtime_context().get_node_id(), host.accelerator, dict(os.environ)]
    def tell(self):
        return self.seen

config = RayInitConfig(sys.argv[1], runtime_env={"env_vars": {"HCCL_CONNECT_TIMEOUT": 9}})
with ray_executor.ray_executor(config) as executor:
    pools = {kind: executor.model_pools(kind, {"actor": shape}, {})["actor"] for kind, shape in
             (("cuda", PoolShape(1, 2)), ("npu", PoolShape(2, 1)))}
    report = {kind: WorkerGroup("witness", pool, Witness).broadcast(Witness.tell) for kind, pool in pools.items()}
    ray_executor.PLACEMENT_TIMEOUT_S = 1
    try:
        executor.model_pools("cuda", {"critic": PoolShape(2, 1)}, {})
    except ConfigError as refusal:
        report["busy"] = str(refusal)
# As the next run of a sweep, which needs what the one before held, or was still waiting for.
ray_executor.PLACEMENT_TIMEOUT_S = 120
with ray_executor.ray_executor(config) as executor:
    pools = executor.model_pools("cuda", {"actor": PoolShape(2, 2)}, {})
    pools |= {"blind": executor.reward_pool(1, 0, False), "sharing": executor.reward_pool(3, 0, True)}
    report |= {role: WorkerGroup("witness", pool, Witness).broadcast(Witness.tell) for role, pool in pools.items()}
print(json.dumps(report))
"""


@on_the_cluster
def test_each_rank_gets_an_accelerator_and_a_busy_cluster_is_not_awaited_for_ever(cluster):
    address, environment, _ = cluster
    words = [sys.executable, "-c", PLACING, address.partition("=")[2]]
    result = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.splitlines()[-1])
    assert len({node for node, _, _ in report["cuda"]}) == 1
    assert sorted((own, seen["CUDA_VISIBLE_DEVICES"]) for _, own, seen in report["cuda"]) == [("0", "0"), ("1", "1")]
    assert len({node for node, _, _ in report["npu"]}) == 2
    for _, own, seen in report["npu"]:
        assert own in ("0", "1") and "ASCEND_RT_VISIBLE_DEVICES" not in seen
        assert (seen["HCCL_CONNECT_TIMEOUT"], seen["HCCL_NPU_SOCKET_PORT_RANGE"]) == ("9", "61000-61050")
    assert "did not free {'GPU': 1} on each of 2 nodes" in report["busy"]
    ranks, blind, sharing = (
        [(node, seen["CUDA_VISIBLE_DEVICES"]) for node, _, seen in report[role]]
        for role in ("actor", "blind", "sharing")
    )
    assert len(set(ranks)) == 4
    assert ranks[0][0] == ranks[1][0] != ranks[2][0] == ranks[3][0]  # Neighbouring ranks share a node.
    assert (blind[0][1], sharing) == ("", ranks[:3])


@on_the_cluster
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
    result = forked_command(
        address, "device=cpu", "trainer.default_local_dir=run", *as_arguments(settings), env=environment, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    (record,) = Run(tmp_path / "run").metrics
    assert (record["rewards/failures/crash"], record["rewards/failures/timeout"]) == (1, 1)
    assert record["critic/score/mean"] == pytest.approx(10 / 12)
    assert_all_ended([{"pid": int(file.stem)} for file in tmp_path.glob("*.pid")])
