"""Ending a session's processes on a node."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.support.processes import assert_all_ended
from workers.liveness import leftovers, node_probe
from workers.liveness.heartbeat import Heartbeat, environment_for_child, heartbeat_folder

ENGINE_THAT_DIES = """
import os, time, setproctitle
from workers.liveness.heartbeat import start_child_heartbeat

start_child_heartbeat("engine")
if os.fork():
    os._exit(1)
setproctitle.setproctitle("VLLM::EngineCore")
print(os.getpid(), flush=True)
time.sleep(60)
"""


@pytest.mark.slow
@pytest.mark.backend("setproctitle")
def test_a_renamed_child_of_a_dead_engine_is_ended(monkeypatch):
    """It would keep the engine's memory and its port."""
    session_id = leftovers.new_session_id()
    monkeypatch.setattr(
        Heartbeat, "current", SimpleNamespace(pool="actor", rank=0, folder=heartbeat_folder(session_id))
    )
    environment = os.environ | environment_for_child()
    words = [sys.executable, "-c", ENGINE_THAT_DIES]
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, start_new_session=True) as engine:
        child = psutil.Process(int(engine.stdout.readline()))
    assert child.name().startswith("VLLM::")
    node_probe.end(session_id)
    assert_all_ended([{"pid": child.pid}])
