"""A chat model behind the OpenAI-compatible server of vLLM or SGLang, in a child process of a replica's first rank."""

import contextlib
import http.client
import os
import socket
import time
from dataclasses import dataclass

from conf.errors import ConfigError
from conf.reward_model_schema import KEY, RewardServerConfig
from workers.cluster.worker_process import WorkerProcess
from workers.device import HARDWARE
from workers.rank import RankContext
from workers.reward_model.checkpoint import RewardCheckpoint
from workers.reward_model.router import Endpoint, Router, address_family
from workers.reward_model.servers.settings import ServerSettings
from workers.rollout.capabilities import EXTERNAL_ENGINES
from workers.rollout.client.process import EngineProcess, engine_environment
from workers.rollout.client.replica import Replica
from workers.specs.model import ModelSpec

_POLL_EVERY_S = 0.2
# The requests that move a server's weights to the host and free its cache, and those that undo that. SGLang must first
# be rid of the requests that a reward has stopped waiting for.
_SLEEP = {
    "vllm": {"/sleep?level=1": "{}"},
    "sglang": {
        "/abort_request": '{"abort_all": true}',
        "/flush_cache?timeout=60": "{}",
        "/release_memory_occupation": "{}",
    },
}
_WAKE = {"vllm": {"/wake_up": "{}"}, "sglang": {"/resume_memory_occupation": "{}"}}


@dataclass(frozen=True)
class ServingJob:
    """The server's settings that the driver derives from the config, the data and the layout."""

    engine: str
    max_model_len: int
    sleeps: bool
    ranks_per_node: int


class ServedRewardWorker:
    """Starts a replica of the server, and makes it sleep and wake. All ranks of the pool make each call together."""

    def __init__(
        self, worker_process: WorkerProcess, spec: ModelSpec, config: RewardServerConfig, job: ServingJob
    ) -> None:
        self.rank, self.device, self.job = RankContext.of(worker_process), spec.device, job
        self.label = f"The reward model's {EXTERNAL_ENGINES[job.engine].label} server"
        self.replica = Replica(self.rank, config.tensor_model_parallel_size, job.ranks_per_node)
        self.process: EngineProcess | None = None
        self.router: Router | None = None
        self.endpoint: Endpoint | None = None
        self._is_asleep = False
        if self.replica.is_first:
            try:
                self._start(worker_process.address, spec, config)
            except BaseException:
                self.close()
                raise
        self.pid = self.process.pid if self.process else os.getpid()
        endpoints: list[Endpoint | None] = self.rank.all_gather(self.endpoint)
        replicas = [endpoint for endpoint in endpoints if endpoint]
        if len(replicas) > 1 and self.rank.index == 0:
            self.router = Router(worker_process.address, replicas)
        host, port = self.router.endpoint if self.router else replicas[0]
        self._address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.release_device()  # The actor's engine starts next, and sizes its cache by the free memory.

    def address(self) -> str:
        """On rank 0, returns the `host:port` behind which all replicas answer."""
        return self._address

    def wake_up(self) -> None:
        """Makes the server ready for requests."""
        self.check_alive()
        if self._is_asleep:
            self.rank.acquire_device(self)
            self.device.release_memory()
            self.replica.gather(None)  # The server wakes only once all of its devices are free.
            self._post(_WAKE[self.job.engine])
            self._is_asleep = False

    def release_device(self) -> None:
        if self.job.sleeps and not self._is_asleep:
            self._post(_SLEEP[self.job.engine])
            self.replica.gather(None)  # No rank goes on before its device is free.
            self._is_asleep = True

    def check_alive(self) -> None:
        """Raises RuntimeError if the server has died, since a reward function may have hidden that behind a score."""
        if self.process and self.process.has_ended:
            raise RuntimeError(f"{self.label}, pid {self.process.pid}, has died. Its last output is above.")

    def close(self) -> None:
        if self.router:
            self.router.close()
        if self.process:
            self.process.close()

    def _start(self, host: str, spec: ModelSpec, config: RewardServerConfig) -> None:
        """Starts the server's process, and waits until it answers."""
        capabilities, url = EXTERNAL_ENGINES[self.job.engine], self.replica.replica_rank.rendezvous_url
        check_installed(self.job.engine, config.python, self.device.kind)
        environment = engine_environment(capabilities, host, url, self.job.sleeps)
        if variable := HARDWARE[self.device.kind].visible_variable:
            environment[variable] = ",".join(self.replica.devices_here)
        # While this socket is bound, the system gives its port to nobody else, yet the server can listen on it.
        with socket.socket(address_family(host)) as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((host, 0))
            self.endpoint = (host, reservation.getsockname()[1])
            settings = self._settings(self.endpoint, spec, config)
            self.process = EngineProcess(
                capabilities, config.python, environment, "workers.reward_model.servers", "reward model's server"
            )
            self.process.call("start", settings)
            self.process.send("run")
            while not self._is_healthy():
                if self.process.has_ended:
                    raise ConfigError(
                        f"{self.label} ended while it started. The cause is in its output above. "
                        f"Check {KEY}.model_path and the keys under {KEY}.rollout."
                    )
                time.sleep(_POLL_EVERY_S)

    def _settings(self, endpoint: Endpoint, spec: ModelSpec, config: RewardServerConfig) -> ServerSettings:
        checkpoint = RewardCheckpoint(spec.config.path)
        return ServerSettings(
            folder=str(checkpoint.whole_folder()),
            name=checkpoint.path,
            is_classifier=checkpoint.model.is_classifier,
            host=endpoint[0],
            port=endpoint[1],
            rendezvous_url=self.replica.replica_rank.rendezvous_url,
            device=self.device.kind,
            dtype=str(self.device.compute_dtype).removeprefix("torch."),
            size=config.tensor_model_parallel_size,
            sleeps=self.job.sleeps,
            seed=config.seed,
            quantization=config.quantization,
            gpu_memory_utilization=config.gpu_memory_utilization,
            max_model_len=self.job.max_model_len,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            enable_chunked_prefill=config.enable_chunked_prefill,
            enable_prefix_caching=config.enable_prefix_caching,
            enforce_eager=config.enforce_eager,
            cudagraph_capture_sizes=config.cudagraph_capture_sizes,
            engine_kwargs=getattr(config.engine_kwargs, self.job.engine),
        )

    def _is_healthy(self) -> bool:
        try:
            return self._request("GET", "/health")[0] == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False

    def _post(self, requests: dict[str, str]) -> None:
        """Posts each body to its route. It does nothing on a rank that has no server."""
        for route, body in requests.items() if self.process else ():
            try:
                status, reply = self._request("POST", route, body)
            except (OSError, http.client.HTTPException) as error:
                raise RuntimeError(f"{self.label} does not answer {route} ({error}). Its output is above.") from None
            if status != http.HTTPStatus.OK:
                raise RuntimeError(f"{self.label} answered {route} with status {status}: {reply}")

    def _request(self, method: str, route: str, body: str | None = None) -> tuple[int, str]:
        assert self.endpoint
        with contextlib.closing(http.client.HTTPConnection(*self.endpoint)) as connection:  # It uses no proxy.
            connection.request(method, route, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            return reply.status, reply.read().decode(errors="replace")


def check_installed(engine: str, python: str | None, device: str) -> None:
    """Raises ResourceUnavailable unless that Python, or else this one, has the engine that serves the reward model."""
    alternative = "serve the reward model yourself, and give the rewards its URL"
    EXTERNAL_ENGINES[engine].check_installed(python, device, f"{KEY}.rollout", alternative)
