import subprocess
import sys

import pytest

# Two ranks that believe they are on two machines, which makes them meet over TCP.
TWO_MACHINES = """
import fcntl, os, socket, struct, subprocess, sys, torch, torch.distributed as dist
from workers.cluster.worker_process import WorkerProcess
from workers.cluster.rendezvous import StoreAddress
from workers.device import Device
from workers.rank import RankContext
from workers.rollout.capabilities import EXTERNAL_ENGINES
from workers.rollout.client.process import engine_environment

SIOCSIFFLAGS, UP = 0x8914, 0x41
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", UP))
receive, send = os.pipe()
child = os.fork()
rank = RankContext(WorkerProcess(0 if child else 1), 2, Device.of_kind("cpu", None), 0)
point = rank.open_store(["127.0.0.1", "other"])
if child:
    os.write(send, repr(point).encode())
rank.init_process_group(point or eval(os.read(receive, 100)))
total = torch.tensor(rank.index + 1)
dist.all_reduce(total)
if child:  # An engine's process joins a store that its rank keeps, by the URL alone.
    url = rank.rendezvous.open(["127.0.0.1", "other"]).url
    joining = f"import torch.distributed as dist; dist.init_process_group('gloo', {url!r}, rank=0, world_size=1)"
    environment = engine_environment(EXTERNAL_ENGINES["vllm"], "127.0.0.1", url, sleeps=False)
    subprocess.run([sys.executable, "-c", joining], env=environment, check=True)
rank.close()
if child:
    os.wait()
    print(point.address, total.item())
"""


@pytest.mark.slow
def test_ranks_on_several_machines_meet_over_tcp():
    """In a network of its own, since PyTorch's store would ask DNS for its peers' names."""
    if subprocess.run("unshare --net true", shell=True, capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    result = subprocess.run(["unshare", "--net", sys.executable, "-c", TWO_MACHINES], capture_output=True, text=True)
    assert result.stdout == "127.0.0.1 3\n", result.stderr
