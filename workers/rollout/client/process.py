"""A rank's handle on its engine's process."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from workers import allocator
from workers.liveness.heartbeat import environment_for_child
from workers.rollout.capabilities import EngineCapabilities

# Our folder comes last on the path: it may be a site-packages, whose libraries must not replace the engine's.
_START = (
    "import sys; sys.path.append(sys.argv[1]); from workers.rollout.servers.main import serve; "
    "serve(sys.argv[2], *map(int, sys.argv[3:]))"
)


def engine_environment(kind: EngineCapabilities, address: str, meeting_url: str, sleeps: bool) -> dict[str, str]:
    """Offline, on the node's own address, and a client of the store that its rank keeps."""
    variables = {"VLLM_HOST_IP": address, "SGLANG_HOST_IP": address}
    variables |= {**kind.default_environment, **os.environ}
    variables.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)  # It is Megatron's, and would make all streams take turns.
    variables |= {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    if (store := urlsplit(meeting_url)).hostname:  # Without all three, the first seat would open the port again.
        variables |= {
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "MASTER_ADDR": store.hostname,
            "MASTER_PORT": str(store.port),
        }
    return allocator.allocator_environment(variables, sleeps) | kind.environment


class EngineProcess:
    def __init__(self, kind: EngineCapabilities, python: str | None, environment: dict[str, str]) -> None:
        self.label = kind.label
        self._connection, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        python = shutil.which(python or sys.executable) or python or sys.executable
        # The engines compile kernels with the `ninja` of their own environment.
        path = os.pathsep.join([os.path.dirname(python), environment.get("PATH", os.defpath)])
        with theirs, lifeline:
            descriptors = (theirs.fileno(), lifeline.fileno())
            arguments = (Path(__file__).parents[3], f"workers.rollout.servers.{kind.name}_server", *descriptors)
            self._process = subprocess.Popen(
                [python, "-P", "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                env=environment | environment_for_child() | {"PATH": path},
                pass_fds=descriptors,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send_bytes(pickle.dumps((method, arguments)))
            result = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            self.close()
            raise RuntimeError(
                f"{self.label}'s process {self.pid} ended in {method}, with status {self._process.returncode}. "
                "Its last output is above."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        """Ends it and its children."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
        self._connection.close()
        self._lifeline.close()
