"""Starts an engine's child process, and calls its methods through a pipe."""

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

# Our folder is first on the path only for our own packages: it may be a site-packages, whose libraries must not
# replace the engine's.
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); import conf, workers; sys.path.append(sys.path.pop(0)); "
    "from workers.rollout.servers.main import serve; serve(*sys.argv[2:4], *map(int, sys.argv[4:]))"
)


def engine_environment(
    capabilities: EngineCapabilities, address: str, rendezvous_url: str, sleeps: bool
) -> dict[str, str]:
    """Returns the environment of an engine's process.

    The engine stays offline, uses the node's address, and joins the rendezvous store that the replica's first rank
    hosts.
    """
    variables = {"VLLM_HOST_IP": address, "SGLANG_HOST_IP": address}
    variables |= {**capabilities.default_environment, **os.environ}
    variables.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)  # Megatron sets it, and it would serialise all CUDA streams.
    variables |= {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    if (
        store := urlsplit(rendezvous_url)
    ).hostname:  # Without all three, the engine's rank 0 would bind the port again.
        variables |= {
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "MASTER_ADDR": store.hostname,
            "MASTER_PORT": str(store.port),
        }
    return allocator.allocator_environment(variables, sleeps) | capabilities.environment


class EngineProcess:
    """A handle on an engine's process, which ends when this process does."""

    def __init__(
        self,
        capabilities: EngineCapabilities,
        python: str | None,
        environment: dict[str, str],
        package: str = "workers.rollout.servers",
        kind: str = "engine",
    ) -> None:
        """Starts the process for the engine's `Server` in `package`. Failure reports call it the rank's `kind`."""
        self.label = capabilities.label
        self._unanswered: str | None = None
        self._connection, child_connection = multiprocessing.Pipe()
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        python = shutil.which(python or sys.executable) or python or sys.executable
        # The engines compile kernels with the `ninja` of their own environment.
        path = os.pathsep.join([os.path.dirname(python), environment.get("PATH", os.defpath)])
        with child_connection, lifeline:
            descriptors = (child_connection.fileno(), lifeline.fileno())
            arguments = (Path(__file__).parents[3], f"{package}.{capabilities.name}_server", kind, *descriptors)
            self._process = subprocess.Popen(
                [python, "-P", "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                env=environment | environment_for_child() | {"PATH": path},
                pass_fds=descriptors,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the server, and returns its result or raises its error."""
        self.send(method, *arguments)
        return self.receive()

    def send(self, method: str, *arguments: Any) -> None:
        """Starts a method of the server, once the previous one has ended, and does not wait for its result."""
        self.receive()
        self._unanswered = method
        with contextlib.suppress(ConnectionError):  # `receive` reports that the process has ended.
            self._connection.send_bytes(pickle.dumps((method, arguments)))

    def receive(self) -> Any:
        """Waits for the method that is under way, if any, and returns its result or raises its error."""
        method, self._unanswered = self._unanswered, None
        if not method:
            return None
        try:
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

    @property
    def has_ended(self) -> bool:
        """Whether the process has ended. It is not reaped, so that `close` can still kill its children."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self._process.returncode is not None or os.waitid(os.P_PID, self.pid, flags) is not None

    def close(self) -> None:
        """Kills the process and its children."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
        self._connection.close()
        self._lifeline.close()
