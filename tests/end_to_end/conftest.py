import os
import secrets
import subprocess
import sys

import pytest

from workers.cluster.loopback import bootstrap_home

# `ray start` adds no second node to a cluster that is held to loopback.
TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
# To Ray, an accelerator is only a count.
node = {"node_ip_address": "127.0.0.1", "num_gpus": 2, "resources": {"NPU": 2}}
cluster.add_node(include_dashboard=False, **node)
cluster.add_node(**node)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    """Two nodes on loopback: the argument and environment with which to join them, and the process that keeps them."""
    environment = {**os.environ, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would hold its count of GPUs against it.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        bootstrap_home() as home,
        subprocess.Popen([sys.executable, "-c", TWO_NODES], env={**environment, "HOME": str(home)}, **pipes) as keeper,
    ):
        address = next(line.split()[1] for line in keeper.stdout if line.startswith("address "))
        yield f"ray_kwargs.ray_init.address={address}", environment, keeper
